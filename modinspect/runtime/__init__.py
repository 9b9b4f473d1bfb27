"""Loading and running models. The only part that imports torch."""
