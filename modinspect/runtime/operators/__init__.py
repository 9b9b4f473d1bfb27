"""Below the modules: the operators that ran, and what they cost."""
