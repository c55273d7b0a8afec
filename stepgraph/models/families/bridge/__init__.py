"""Running transformers' own code for a dense decoder on our attention, compiler and graphs.

Importing its modules imports transformers, which takes seconds.
"""
