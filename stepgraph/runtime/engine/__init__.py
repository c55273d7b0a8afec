"""The engine core, and a request's way into it and out of it."""
