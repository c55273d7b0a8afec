"""Image prompts: reading and preprocessing images, and running the vision tower."""
