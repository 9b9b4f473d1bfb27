"""What a launcher has told this process through its environment."""

import os


def given_rank(*, or_task: bool = True) -> int | None:
    """None if it was started alone. `or_task` also takes srun's number for each of its tasks."""
    for name in ("RANK", "SLURM_PROCID") if or_task else ("RANK",):
        if (text := os.environ.get(name, "").strip()).isdecimal():  # some set -1 for none
            return int(text)
    return None
