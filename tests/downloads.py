"""Other people's model files, fetched on first use and kept in the user's cache folder."""

import subprocess
import sys
import zipfile
from pathlib import Path

from filelock import FileLock

CACHE = Path.home() / ".cache" / "modinspect-tests"


def file_from_wheel(requirement, member):
    """The path of one file out of a published wheel, which is never installed."""
    folder = CACHE / requirement
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / member).exists():
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--only-binary=:all:", "-d", folder, requirement], check=True)
            with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
                wheel.extract(member, folder)
    return folder / member
