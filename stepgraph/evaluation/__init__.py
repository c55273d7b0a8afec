"""Evaluation by the rules of lm-evaluation-harness, without importing it."""
