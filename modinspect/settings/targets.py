"""What a TARGET names: a file or folder, code, or a model on the Hugging Face Hub."""

import re
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from modinspect.errors import InspectError

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")
# What `timm:NAME` and `torchvision:NAME` may begin with and still be Python's `module:name`.
_ATTRIBUTES = {
    "timm": {"create_model", "data", "layers", "loss", "models", "task", "utils"},
    "torchvision": {"models", "ops", "transforms"},
}
_HUB_PREFIX = re.compile(r"hf:(//)?|(?P<url>(https?://)?(www\.)?(huggingface|hf)\.co/)", re.I)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Other revisions hold no slash, or spell it %2F, as in the hub's own addresses.
_REVISION = r"(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+)"
_HUB_FORMS: tuple[str, ...] = (
    rf"(?P<repo>[^/@]+(/[^/@]+)?)@{_REVISION}(/(?P<path>.+))?",
    r"(?P<repo>[^/@]+(/[^/@]+)?)(/(?P<path>[^@]+))?(@(?P<revision>.+))?",
)
_URL_FORMS = (
    rf"(?P<repo>[^/]+(/[^/]+)??)/(tree|blob|resolve|raw|commit)/{_REVISION}(/(?P<path>.+))?",
    *_HUB_FORMS,
)


class Code(Struct, frozen=True):
    """`path/to/file.py:name` or `package.module:name`."""

    source: str
    name: str


class Stock(Code, frozen=True):
    """`timm:NAME` or `torchvision:NAME`: an architecture in the registry of `source`."""


class Hub(Struct, frozen=True):
    """`hf:org/name/path@revision`. `path` is a subfolder or a file."""

    repo: str
    revision: str | None = None
    path: str = ""

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        path = f"/{self.path}" if self.path else ""
        # After a path, all that follows the @ is the revision.
        return f"hf:{self.repo}{path}{revision}"


def names_hub(text: str) -> bool:
    """Whether it begins with `hf:` or is an address on the hub."""
    return bool(_HUB_PREFIX.match(text.strip()))


def parse_target(text: str) -> Path | Code | Hub:
    path = Path(text).expanduser()
    if path.suffix == ".py" and path.is_file():
        raise InspectError(
            f"{text} is Python source. Say which module, class or function in it: {text}:NAME"
        )
    if text and path.exists():
        return path
    if names_hub(text):
        return _parse_hub(text)
    if re.match(r"https?://", text):
        raise InspectError(f"{text} is not on the Hugging Face Hub. Download it and give the file.")
    source, colon, name = text.rpartition(":")
    source = source.removesuffix(":")  # pytest's file.py::name
    name = name.removesuffix("()")
    if source in _ATTRIBUTES and name and name.partition(".")[0] not in _ATTRIBUTES[source]:
        return Stock(source, name)
    if colon and _DOTTED_NAME.fullmatch(name):
        if source.endswith(".py"):
            return Code(str(Path(source).expanduser()), name)
        if _DOTTED_NAME.fullmatch(source):
            return Code(source, name)
    if colon:
        raise InspectError(
            f"{text} is not a file, and not code in the form file.py:name or package.module:name."
        )
    raise InspectError(f"{text}: no such file or folder.")


def _parse_hub(text: str) -> Hub:
    rest, forms = text.strip(), _HUB_FORMS
    # `hf:` may be followed by a pasted address.
    while prefix := _HUB_PREFIX.match(rest):
        rest = rest[prefix.end() :].lstrip()
        if prefix["url"]:
            rest, forms = re.split(r"[?#]", rest)[0], _URL_FORMS
    rest = rest.strip("/")
    if rest.startswith(("datasets/", "spaces/")):
        raise InspectError(f"{text} is a data set or a Space. Give a model's repository.")
    found = next(filter(None, (re.fullmatch(form, rest) for form in forms)), None)
    path = unquote(found["path"] or "").strip("/") if found else ""
    if not found or not _HUB_NAME.fullmatch(found["repo"]) or ".." in path.split("/"):
        raise InspectError(
            f"{text} is not a model on the hub. Write hf:org/name, hf:org/name@revision or "
            "hf:org/name/subfolder."
        )
    return Hub(found["repo"], found["revision"] and unquote(found["revision"]), path)
