"""Where configuration becomes a working engine. Start at `build.py`."""
