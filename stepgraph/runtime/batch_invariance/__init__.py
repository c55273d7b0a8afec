"""`batch_invariant=True`: results that do not depend on what else is in a step."""
