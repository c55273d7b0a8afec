"""Making a model that has no weights yet into one rank's part of it. Model files know nothing."""
