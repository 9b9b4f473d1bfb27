"""What another program is for, as far as its command line tells."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# Each pattern is matched against the program's name and its arguments, joined by spaces.
_GIT = r"git( (-[Cc] \S+|--?[\w-]+(=\S+)?))*"
_REMOTE = r"(\w+://|[\w.@-]+:)\S*"
_COPIERS = r"(scp|rsync|rclone|gsutil|gcloud storage|aws( --\S+( \S+)?)* s3|s5cmd|azcopy)"
_SENDS = re.compile(
    r"curl(?= )(.* (-[a-zA-Z]*[dFT]|--(data|form|upload-file|json|mail-from))"
    r"|.* (-[a-zA-Z]*X ?|--request )(?!GET|HEAD)\S)"
    r"|wget .*--(post-|body-|method)"
    rf"|{_GIT} (push|send-pack|lfs push)|git-lfs (pre-)?push"
    rf"|{_COPIERS}( .*)? ({_REMOTE}( -\S+( [^-\s]\S*)?)*$|rm |delete )"
    r"|(hf|huggingface-cli) upload|docker push|wandb-core|(send)?mailx?( |$)|msmtp"
)
_DOWNLOADS = re.compile(
    rf"(curl|wget|aria2c|axel|gdown|kaggle|pip[\d.]*|uv|git-lfs|git-remote-\w+)( |$)|{_COPIERS} "
    rf"|{_GIT} (clone|fetch|pull|ls-remote|submodule|lfs)|(hf|huggingface-cli) download"
)
_UNPACKS = re.compile(r"(unzip|gunzip|bunzip2|unxz|unrar|7z) |tar (.* )?(-?[a-z]*x|--extract)")
_QUERIES = re.compile(
    r"(nvidia-smi|rocm-smi)(?!.* (-r|-pl|-pm|-ac|-lgc|-c|-e|mig|--(gpu-reset|power-l|set|reset)))"
    rf"|{_GIT} (rev-parse|rev-list|describe|status|diff|log|show|ls-files|version|config --get"
    r"|branch( --show-current)?$|remote( -v$| get-url))|\S+ (--version|-V)$"
    r"|(uname|hostname$|whoami|id|lscpu|lspci|lsb_release|nproc|free|df|du|ps|uptime|date$|ls|pwd"
    r"|cat|head|tail|grep|awk|cut|sort|tr|wc|which|file|echo|true|sleep|getconf|clear|tput|stty"
    r"|fc-list|ldconfig -p|sysctl -n|pip[\d.]* (list|freeze|show))( |$)"
    # What torch starts for its compiler and its shared memory, and decoders of data.
    r"|(\S*-)?(gcc|g\+\+|cc|c\+\+|clang|clang\+\+|nvcc|ptxas|ld|ninja|objdump)(-\d+)?( |$)"
    r"|(torch_shm_manager|ffmpeg|ffprobe|sox)( |$)"
    r"|python[\d.]* .*(torch[/\\]_inductor[/\\]|multiprocessing\.|joblib\.externals\.loky)"
)


def _line(command: Sequence[str]) -> str:
    name = os.path.basename(command[0]).removesuffix(".exe") if command else ""
    return " ".join([name, *command[1:]])


def sends(command: Sequence[str]) -> bool:
    return bool(_SENDS.match(_line(command)))


def downloads(command: Sequence[str]) -> bool:
    return bool(_DOWNLOADS.match(_line(command))) and not sends(command)


def unpacks(command: Sequence[str]) -> bool:
    return bool(_UNPACKS.match(_line(command)))


def is_python_script(name: str) -> bool:
    """Of a command on PATH. For a long path, pip writes a line of shell that starts Python."""
    with suppress(OSError), open(shutil.which(name) or "", "rb") as file:
        return bool(re.match(rb"#!(.*python|/bin/sh\n'''exec')", file.read(512)))
    return False


def acting(given: Any) -> list[list[str]]:
    """Of a command as `subprocess` takes it, or of those in a shell's line: all but the queries."""
    is_line = isinstance(given, str | bytes | os.PathLike)
    command = list(map(os.fsdecode, ["sh", "-c", given] if is_line else given))
    is_shell = len(command) > 2 and command[1] in ("-c", "/c") and "python" not in command[0]
    commands = _commands_in(command[2]) if is_shell else [command]
    return [each for each in commands if each and not _QUERIES.match(_line(each))]


def _commands_in(line: str) -> list[list[str]]:
    words = shlex.shlex(re.sub(r"[`\n]|\$\(", " ; ", line), posix=True, punctuation_chars=True)
    words.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in words:
            if word and not word.strip(";|&()"):
                commands.append([])
            elif commands[-1] or not re.match(r"\w+=", word):
                commands[-1].append(word)
    except ValueError:
        return [["sh"]]
    return list(filter(None, commands))


def described(command: Sequence[str]) -> str:
    """Its name and the plain words that follow. Other arguments may hold a secret."""
    plain = re.match(r"\S*( [a-z][a-z\d-]{1,11}(?= |$)){0,2}", _line(command))
    return plain.group() if plain else ""
