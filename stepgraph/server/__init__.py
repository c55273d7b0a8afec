"""The HTTP server of `stepgraph serve`: OpenAI's API over an `AsyncLLM`."""
