"""From conversations to prompts, through a chat template."""
