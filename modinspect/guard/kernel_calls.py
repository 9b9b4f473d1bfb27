"""Deciding each call that the kernel hands us: keeping its file, or refusing its connection."""

import errno
import ipaddress
import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from modinspect import processes
from modinspect.guard import programs
from modinspect.guard.hosts import Hosts
from modinspect.guard.plan import Plan
from modinspect.guard.session import Session
from modinspect.guard.settling import being_written
from modinspect.guard.syscalls import Call

_NAME_SERVICE, _NO_PORT = 53, 0  # the C library connects to port 0 to sort addresses


class Decider:
    def __init__(self, plan: Plan, session: Session, script: int) -> None:
        self._session, self._hosts, self._script = session, Hosts(plan.hosts), script

    def __call__(self, call: Call) -> bool:
        session = self._session
        session.settler.tick(moved_on=call.thread)
        if call.address is not None:
            self._connect(call.thread, *call.address)
        if call.change is None:
            return True
        process = _process_of(call.thread)
        if call.change.kind in ("write", "empty", "create"):
            self._note_data(process, call.change.path)
        return session.keeper.before(call.change, process, call.thread)

    def _note_data(self, process: int, path: str) -> None:
        notes = self._session.notes
        if path.startswith("/dev/") or self._guards_itself(process):
            return
        for command in self._commands(process):
            if programs.downloads(command) or (programs.unpacks(command) and not notes.late):
                with suppress(OSError):
                    notes.add("data", path)
                return

    def _connect(self, thread: int, address: str, port: int) -> None:
        """What a native program sends cannot be seen, so its command line decides."""
        process = _process_of(thread)
        if port in (_NAME_SERVICE, _NO_PORT) or self._guards_itself(process):
            return
        commands = list(self._commands(process))
        words = (word for command in commands[:1] for word in command if "://" in word)
        if self._hosts.allows_address(address, port) or any(map(self._hosts.allows_url, words)):
            return
        sender = next(filter(programs.sends, commands), None)
        is_local = ipaddress.ip_address(address).is_loopback
        is_harmless = is_local and (not _runs_python(process) or _is_served_within(port))
        if sender is None and (is_harmless or any(map(programs.downloads, commands))):
            return
        name = programs.described(sender or next(iter(commands), []))
        self._session.notes.add("unsent", f"the connection of {name} to {address}")
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    def _guards_itself(self, process: int) -> bool:
        """The script does, from inside, and so does a Python that holds the notes open."""
        if process == self._script:
            return True
        notes = os.stat(self._session.notes.lines.path)
        return (notes.st_dev, notes.st_ino) in being_written([process])

    def _commands(self, pid: int) -> Iterator[list[str]]:
        """Its own and those of the programs that started it, as git starts its helpers."""
        with suppress(psutil.Error):
            process: psutil.Process | None = psutil.Process(pid)
            while process is not None and process.pid not in (self._script, os.getpid()):
                command = process.cmdline()
                is_python = len(command) > 1 and "python" in os.path.basename(command[0])
                is_script = is_python and (command[1] == "-m" or not command[1].startswith("-"))
                yield command[1 + (command[1] == "-m") :] if is_script else command
                process = process.parent()


def _runs_python(process: int) -> bool:
    """One that our guard could not enter, as under `-I`, may send anything."""
    return os.path.basename(os.readlink(f"/proc/{process}/exe")).startswith("python")


def _is_served_within(port: int) -> bool:
    """By the script or a process that it started, as for a simulator or another rank."""
    listening = (each for each in psutil.net_connections() if not each.raddr)
    servers = {each.pid for each in listening if each.laddr[1:] == (port,)}
    return any(process.pid in servers for process in processes.descendants())


def _process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"Tgid:"))
