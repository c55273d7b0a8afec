"""Speculative decoding: the drafters, which propose the tokens that a verify step checks."""
