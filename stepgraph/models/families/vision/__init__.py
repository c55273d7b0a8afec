"""Vision towers: from an image's pixels to the input embeddings of its tokens."""
