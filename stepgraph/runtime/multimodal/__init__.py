"""Prompts that bring more than text."""
