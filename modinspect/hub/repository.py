"""A repository on the hub at one commit, and its files, read by byte range."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from modinspect.errors import InspectError, describe
from modinspect.settings.targets import Hub

_LEAST_BYTES = 8192  # of a request; a model may have two hundred shards
_MOST_SKIPPED = 1 << 20  # where a server sends the whole file for a part of it


class Unreachable(InspectError):
    """The hub did not answer, so what is in the cache is the best there is."""


class Repository:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        with _explained(hub):
            info = huggingface_hub.HfApi().model_info(
                hub.repo, revision=hub.revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
        self.commit = info.sha or hub.revision  # so that a push cannot come between two reads
        self.names = {file.rfilename for file in info.siblings or ()}

    def place_of(self, name: str) -> Hub:
        return Hub(self.hub.repo, self.hub.revision, name)

    def download(self, name: str, folder: str) -> Path:
        """For the small files. It lands in `folder` under its own name."""
        file = RemoteFile(self, name)
        path = Path(folder, posixpath.basename(name))
        path.write_bytes(file.read(0, file.size))
        return path


class RemoteFile:
    """Keeps what it has fetched, so reading a header twice costs nothing."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.place = repository.place_of(name)
        self._url = huggingface_hub.hf_hub_url(self.place.repo, name, revision=repository.commit)
        self._parts: dict[int, bytes] = {}
        self.size = 0
        self._parts[0] = self._fetch(0, _LEAST_BYTES)

    def read(self, start: int, size: int) -> bytes:
        end = start + size
        reaching = (at for at, part in self._parts.items() if at <= start <= at + len(part))
        first = max(reaching, key=lambda at: at + len(self._parts[at]), default=start)
        part = self._parts.get(first, b"")
        if (have := first + len(part)) < end:
            part += self._fetch(have, min(max(end - have, _LEAST_BYTES), self.size - have))
            self._parts[first] = part
        return part[start - first : end - first]

    def _fetch(self, start: int, size: int) -> bytes:
        wanted = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        request = utils.http_stream_backoff(
            "GET",
            self._url,
            headers=utils.build_hf_headers() | wanted,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
            max_retries=2,
        )
        with _explained(self.place), request as response:
            if response.status_code == 416 and not start:  # an empty file has no first byte
                return b""
            utils.hf_raise_for_status(response)
            is_part = response.status_code == 206
            length = response.headers.get("content-range" if is_part else "content-length", "")
            skip = 0 if is_part else start
            if skip > _MOST_SKIPPED or not length.rpartition("/")[2].isdigit():
                raise InspectError(
                    f"The server does not send parts of {self.place}. --load downloads all of it."
                )
            self.size = int(length.rpartition("/")[2])
            size, data = min(size, self.size - start), bytearray()
            for block in response.iter_bytes():
                data += block
                if not is_part and len(data) >= skip + size:
                    break
        if len(data) < skip + size:
            raise InspectError(f"The server sent too little of {self.place}. Try again.")
        return bytes(data[skip : skip + size])


@contextmanager
def _explained(hub: Hub) -> Iterator[None]:
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except InspectError:
        raise
    except errors.GatedRepoError as error:
        raise InspectError(f"{hub} is gated. Ask for access on its page, and {log_in}.") from error
    except errors.RepositoryNotFoundError as error:
        raise InspectError(f"The hub has no {hub.repo}. If it is private, {log_in}.") from error
    except errors.RevisionNotFoundError as error:
        raise InspectError(f"{hub.repo} has no branch, tag or commit {hub.revision}.") from error
    except errors.HfHubHTTPError as error:
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        kind = Unreachable if error.response.status_code >= 429 else InspectError
        raise kind(f"Cannot read {hub}: the hub answered {status}.") from error
    except Exception as error:  # the HTTP library, and so its errors, differ between releases
        raise Unreachable(f"Cannot read {hub}: {describe(error)}") from error
