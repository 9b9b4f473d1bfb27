"""What a step costs: operators, FLOPs, memory and time."""
