"""Requests that end in a vector, where others go on to sample."""
