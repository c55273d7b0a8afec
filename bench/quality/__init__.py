"""How right the results are, on real weights."""
