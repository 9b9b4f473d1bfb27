"""Running a command on every rank, and merging what the ranks report."""
