"""One driver for each kind of module. A driver turns its module's calls into recorder events."""
