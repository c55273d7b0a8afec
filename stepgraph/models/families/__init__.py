"""One short file for each model family, and the bridge that runs transformers' own code."""
