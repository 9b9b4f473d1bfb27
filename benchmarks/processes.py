"""Timing whole Python processes, by CPU time on one thread."""

import os
import statistics
import subprocess
import sys


def run(*arguments, cwd=None):
    """The seconds and the peak megabytes of `python ARGUMENTS`. Exit code 1 means findings."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = usage.ru_utime + usage.ru_stime
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{arguments} failed")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def interleaved(commands, rounds):
    """The median seconds and megabytes of each command, after one round to warm the caches."""
    results = [[run(*command) for command in commands] for _ in range(rounds + 1)][1:]
    return [
        tuple(map(statistics.median, zip(*each, strict=True)))
        for each in zip(*results, strict=True)
    ]
