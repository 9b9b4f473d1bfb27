"""The work of each command: a target in, a report out. They import torch only to run a model."""
