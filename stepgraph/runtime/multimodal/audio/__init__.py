"""Audio prompts: reading clips, and running a speech model's encoder."""
