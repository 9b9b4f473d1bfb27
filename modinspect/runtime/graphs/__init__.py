"""The model as one flat graph of operators, and what a pass does to such a graph."""
