"""Harmony, the chat format of gpt-oss: an answer is a series of messages, each on a channel."""
