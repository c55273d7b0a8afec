"""From a model's answer to a message with content, reasoning and tool calls."""
