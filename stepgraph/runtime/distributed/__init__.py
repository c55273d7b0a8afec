"""Running one engine over several ranks."""
