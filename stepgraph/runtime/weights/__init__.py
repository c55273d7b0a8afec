"""An engine's weights: loading them, updating them in place, and sleep mode."""
