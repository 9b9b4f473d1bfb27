"""Models that were chosen to be hard to guess, in the form of the sweep's cases."""
