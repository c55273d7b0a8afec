"""LongRoPE: choosing the short or the long factors for each sequence."""
