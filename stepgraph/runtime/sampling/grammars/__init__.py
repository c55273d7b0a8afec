"""Schemas, regular expressions and grammars, compiled for llguidance."""
