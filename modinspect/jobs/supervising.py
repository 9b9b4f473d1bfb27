"""A parent for the process that runs a user's script, so that no ending passes for a clean one."""

import os
import signal
import sys
import time
from collections.abc import Callable

from modinspect.errors import InspectError
from modinspect.jobs import isolation

_SECONDS_TO_LEAVE = 5  # for the script's atexit handlers; its threads may never end


def supervised(work: Callable[[], int]) -> int:
    """The exit code of the work. The child goes on to exit as any Python program does."""
    if not isolation.wanted or sys.platform != "linux" or "torch" in sys.modules:
        return work()
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        os.close(reading)
        process, code = os.getpid(), 2
        try:
            code = work()
        finally:
            if os.getpid() == process:
                os.write(writing, bytes([code]))
        return code

    os.set_blocking(reading, False)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(child, number))
    told, deadline = b"", None
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if not told and (told := _read(reading)):
            deadline = time.monotonic() + _SECONDS_TO_LEAVE
        if deadline is not None and time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.02)
    if told := told or _read(reading):
        return told[0]
    status = os.waitstatus_to_exitcode(ended[1])
    how = f"with code {status}" if status >= 0 else f"by signal {signal.Signals(-status).name}"
    raise InspectError(f"The script's process ended {how}, before there was a report.")


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1)
    except BlockingIOError:
        return b""
