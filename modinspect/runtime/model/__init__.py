"""A live model: its modules and tensors, and keeping it as it was."""
