"""The task of generating text: its requests, its head and its outputs."""
