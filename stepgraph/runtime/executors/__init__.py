"""What stands behind an `LLM`: an engine in this process, or workers that each hold one."""
