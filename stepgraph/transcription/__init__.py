"""Transcribing recordings of any length, as ordinary requests to an engine with a speech model.

`cutting` makes clips of a file, `decoding` says which requests a clip needs, and a `Recording`
collects a file's segments. None of them waits: `batch` drives them for `LLM`, and `streaming` for
the server.
"""
