"""From a plain model to compiled pieces: trace, fuse, split, compile, cache."""
