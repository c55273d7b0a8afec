"""What one feature costs or gains."""
