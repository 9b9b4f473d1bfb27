"""One rank of a job under torchrun, or of a plan with --world-size."""
