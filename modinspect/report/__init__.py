"""The frozen records that every other part speaks. Those in a report are also its JSON."""

from collections.abc import Callable

# A report prints itself, but knows no renderer. The package's `__init__` gives it this one.
printer: Callable[..., str]
