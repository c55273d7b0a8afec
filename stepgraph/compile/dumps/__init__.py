"""Describing a compilation for people: a report, and the pages and files made of it."""
