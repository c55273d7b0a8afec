"""Where configuration becomes objects. `build.py` calls the rest."""
