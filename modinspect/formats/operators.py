"""The operators of a saved program that reach outside the process, found by reading its text.

torch runs whatever source an archive holds, and not only what it would itself have written. So a
name counts however it is reached: `torch.save(x, path)`, through a variable that holds `torch`,
or through `getattr`.
"""

import codecs
import re
from collections.abc import Iterator
from itertools import pairwise

from modinspect.formats.documents import decode

# Each operator's own name, and its library.
_OPERATORS = {
    **dict.fromkeys(("save", "from_file", "dist_backward", "to_here"), "aten"),
    **dict.fromkeys(("rpc_async", "rpc_sync", "rpc_remote", "PythonOp"), "prim"),
    **dict.fromkeys(("read_file", "write_file"), "image"),
    **dict.fromkeys(("read_video_from_file", "probe_video_from_file"), "video_reader"),
    **dict.fromkeys(("create_from_file", "encode_audio_to_file"), "torchcodec_ns"),
    **dict.fromkeys(("sox_io_load_audio_file", "sox_io_save_audio_file"), "torchaudio"),
    **dict.fromkeys(("sox_io_get_info", "sox_effects_apply_effects_file"), "torchaudio"),
    "load_tensor": "debugprims",
}
# Libraries whose operators talk to other processes, and a class that opens files and URLs.
_LIBRARIES = (
    "c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "symm_mem",
    "dist_c10d", "dist_rpc",
)  # fmt: skip
_NAMES = (
    {name: f"{library}::{name}" for name, library in _OPERATORS.items()}
    | {library: f"{library}::*" for library in _LIBRARIES}
    | {"Video": "torchvision::Video"}
)

# One of the names, or a string that could spell one by escapes or by being joined to the next.
_WORTH_READING = re.compile("|".join(_NAMES) + r"""|\\|#|["']\s*["']""")
# The other patterns are compiled only when they are used, which most files never need.
_TOKEN = r"""(?sx)(?P<skipped>\#[^\n]*|[\s\\]+)
    | (?P<text>"{3}(?:\\.|[^\\])*?"{3} | '{3}(?:\\.|[^\\])*?'{3}
        | "(?:\\.|[^\\"\n])*+" | '(?:\\.|[^\\'\n])*+')
    | [A-Za-z_]\w* | [^\s\w] | \w"""
# How TorchScript reaches its operators, and the parts of the path that come before a name.
_ROOTS = {"torch": 1, "aten": 1, "prim": 1, "ops": 2}
_JSON_STRING = rb'"(?:\\.|[^\\"])*+"'
_EXPORTED = rb'"(target|as_operator|expr_str|guards_code)"\s*:\s*(%s|\[(?:[\s,]|%s)*+)' % (
    _JSON_STRING,
    _JSON_STRING,
)
_PYTHON = r"__(?:import|builtins|globals|subclasses)__|\b(?:eval|exec|open)(?=\s*\()"


def in_script(code: str) -> Iterator[str]:
    """Those in one file of TorchScript source."""
    if not _WORTH_READING.search(code):
        return
    paths = _dotted(_tokens(code))
    # Once `torch` or `ops.aten` is held in a variable, any name or string could be an operator's.
    held = any(len(path) <= _ROOTS.get(path[0], 0) for path in paths)
    for path in paths:
        builtin = path[0] in _ROOTS or path[:3] == ["__torch__", "torch", "classes"]
        if held or builtin or path[0].startswith("rpc_"):
            yield from (_NAMES[name] for part in path if (name := part.lstrip('"')) in _NAMES)


def _dotted(tokens: list[str]) -> list[list[str]]:
    """The tokens, with those that dots join in one list."""
    paths = [[""]]
    for last, token in pairwise(["", *tokens]):
        if last == "." and not paths[-1][-1].isdigit():
            paths[-1].append(token)
        elif token != ".":
            paths.append([token])
    return paths


def in_export(program: bytes) -> Iterator[str]:
    """Those in a graph. torch follows a target's dots, and evaluates sizes and guards as Python."""
    from modinspect.formats.pickle_names import dangerous

    # JSON may spell any letter as an escape.
    text = re.sub(rb"\\\\|\\u00([46][1-9a-f]|[57][0-9a]|5f)", _letter, program, flags=re.IGNORECASE)
    targets, expressions = set[str](), set[str]()
    for key, value in set(re.findall(_EXPORTED, text)):
        into = targets if key in (b"target", b"as_operator") else expressions
        into.update(decode(each, str, "program") for each in re.findall(_JSON_STRING, value))
    for target in targets:
        if target.startswith("torch.ops."):
            yield from (_NAMES[part] for part in target.split(".")[2:4] if part in _NAMES)
        else:
            yield from dangerous([target])
    for expression in expressions:
        yield from re.findall(_PYTHON, expression)
        yield from dangerous(re.findall(r"\btorch\.[\w.]+", expression))


def _letter(escape: re.Match[bytes]) -> bytes:
    return bytes.fromhex(escape[1].decode()) if escape[1] else escape[0]


def _tokens(code: str) -> list[str]:
    """A string becomes a quote and its value, joined to any string that comes just before."""
    tokens: list[str] = []
    for match in re.finditer(_TOKEN, code):
        if match.lastgroup is None:
            tokens.append(match[0])
        elif match.lastgroup == "text":
            quotes = 3 if match[0][:3] in ('"""', "'''") else 1
            start = tokens.pop() if tokens and tokens[-1][0] == '"' else '"'
            tokens.append((start + _unescaped(match[0][quotes:-quotes][:1000]))[:1000])
    return tokens


def _unescaped(text: str) -> str:
    """Decode the escapes that could hide a letter of an operator's name, or join two lines."""
    return re.sub(
        r"\\([0-3][0-7]{2}|x[0-9a-fA-F]{2}|\n)",
        lambda escape: codecs.decode(escape[0], "unicode_escape"),
        text,
    )
