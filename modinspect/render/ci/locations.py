"""Where in the repository a finding belongs, for the formats that attach it to a file."""

import os
from pathlib import Path

from modinspect.report.findings import Finding


class Repository:
    """The checkout around the current folder, or that folder itself."""

    def __init__(self) -> None:
        here = Path.cwd()
        self.root = next((p for p in (here, *here.parents) if (p / ".git").exists()), here)

    def target_name(self, target: str) -> str:
        """The same text from whichever folder lint was run."""
        if os.path.exists(target):
            return self._relative(target)
        source, _, name = target.rpartition(":")
        return f"{self._relative(source)}:{name}" if os.path.isfile(source) else target

    def target_file(self, target: str) -> str | None:
        source = target.rpartition(":")[0]
        module = source.replace(".", "/")
        places = (f"{target}/config.json", target, source, f"{module}.py", f"{module}/__init__.py")
        return next((self._relative(place) for place in places if os.path.exists(place)), None)

    def locate(self, target: str, finding: Finding) -> tuple[str | None, int | None]:
        """The finding's line if it is in the repository's own code, or else the model's file."""
        if finding.file and os.path.isfile(finding.file):
            file = self._relative(finding.file)
            foreign = {"..", "site-packages", "dist-packages"}.intersection(file.split("/"))
            if not foreign and not os.path.isabs(file):
                return file, finding.line
        file_of_target = self.target_file(target)
        is_there = finding.file and self._relative(finding.file) == file_of_target
        return file_of_target, finding.line if is_there else None

    def _relative(self, path: str) -> str:
        # Folders are resolved as the root's are, but a link to a file keeps its own name.
        folder, name = os.path.split(os.path.abspath(path))
        whole = Path(folder).resolve() / name
        try:
            return Path(os.path.relpath(whole, self.root)).as_posix()
        except ValueError:  # on Windows, no relative path leads to another drive
            return whole.as_posix()
