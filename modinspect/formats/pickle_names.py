"""What the names in a pickle mean for whoever loads it."""

import re
from collections.abc import Iterable

# Packages in which nearly anything runs code, or reaches files, processes or the network.
_PACKAGES = """
    _ctypes _frozen_importlib _frozen_importlib_external _imp _pickle _posixsubprocess _socket
    _thread _winapi aiohttp asyncio bdb cProfile commands compileall ctypes doctest ensurepip
    ftplib http httplib httpx idlelib imp importlib marshal multiprocessing nt os pdb pickle pip
    pkgutil posix pty py_compile pydoc requests runpy shelve shutil smtplib socket ssl subprocess
    sys telnetlib timeit urllib urllib2 urllib3 venv webbrowser zipimport
"""
_NAMES = r"""
    (builtins|__builtin__|__builtins__)\.(eval|exec|execfile|compile|open|file|__import__|apply
        |breakpoint|input|globals|locals|vars)
    | _?operator\.(attrgetter|methodcaller|call)
    | _?io\.(open|open_code|FileIO) | codecs\.open | (gzip|bz2|lzma|tarfile)\.open
    | logging\.(FileHandler|config\.\w+) | pathlib\.(\w+\.)*\w*Path\.\w+
    | code\.(interact|Interactive\w+) | codeop\.\w+ | profile\.(run\w*|Profile) | trace\.Trace
    | platform\.(popen|_syscmd_\w+) | types\.(CodeType|FunctionType|LambdaType)
    | dill\.(_dill\.)?(_create_code|_create_function|_import_module|_eval_repr|loads?)
    | cloudpickle\.(\w+\.)?(_make_function|_make_skel_func|_builtin_type|subimport|loads?)
    | joblib\.(\w+\.)?load | pandas\.([\w.]+\.)?(read_pickle|eval) | yaml\.(unsafe_)?load
    | sympy\.([\w.]+\.)?(sympify|parse_expr|lambdify)
    | numpy\.([\w.]+\.)?(load|runstring|exec_command) | numpy\.f2py\.[\w.]+
    | torch\.(serialization\.|jit\.)?(load|save) | torch\.hub\.\w+
    | torch\.utils\.(collect_env|cpp_extension|bottleneck)\.[\w.]+
    | torch\._inductor\.codecache\.[\w.]+
"""
# Plain data that happens to live in one of those packages.
_HARMLESS = re.compile(
    r"(os|posix|nt)\.(stat_result|statvfs_result|terminal_size|uname_result|times_result)"
    r"|subprocess\.CompletedProcess|urllib\.parse\.\w+Result|http\.HTTPStatus|sys\.version_info"
)
# A dotted name can reach these through any module that has imported them.
_REACHED = r"os|posix|nt|sys|subprocess|builtins|importlib|__builtins__|__globals__|__subclasses__"
_DANGEROUS = re.compile(
    rf"(({'|'.join(_PACKAGES.split())})\.|({_NAMES})($|\.))|.*\.({_REACHED})($|\.)", re.VERBOSE
)
_WEIGHTS_ONLY = re.compile(
    r"""_codecs\.encode | builtins\.(bytearray|complex|set) | collections\.(Counter|OrderedDict)
    | torch\.(cuda\.)?(sparse\.)?\w*(Storage|Tensor) | torch\.storage\.(Unt|T)ypedStorage
    | torch\.(Size|device|bool|per_(channel|tensor)_\w+|(b?float|b?complex|q?u?int|bits)\d\w*)
    | torch\._utils\._rebuild_\w+ | torch\._tensor\._rebuild_from_type_v2
    | torch\.nn\.parameter\.Parameter | torch\.serialization\._get_layout""",
    re.VERBOSE,
)


def dangerous(names: Iterable[str]) -> list[str]:
    """The `module.name`s that run code, or reach files, processes or the network."""
    return [name for name in names if _DANGEROUS.match(name) and not _HARMLESS.fullmatch(name)]


def refused_by_weights_only(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _WEIGHTS_ONLY.fullmatch(name)]
