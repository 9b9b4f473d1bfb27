"""For each lint rule: models with its fault, then their legitimate twins."""
