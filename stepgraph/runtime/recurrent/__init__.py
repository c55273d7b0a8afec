"""Models with recurrent layers. Their state is a kind of cache: see `cache/recurrent.py`."""
