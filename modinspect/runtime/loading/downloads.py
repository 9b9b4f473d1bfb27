"""A model on the Hugging Face Hub, fetched into its cache with only the files that are needed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from modinspect.errors import InspectError
from modinspect.formats.hub_folder import describes_model
from modinspect.runtime.libraries.library import failing_as
from modinspect.settings.options import Options
from modinspect.settings.targets import Hub

_OTHER_VARIANTS = ["*/*", "openvino*", "*.fp16.*", "*.fp32*", "ggml*"]


def download(hub: Hub, options: Options, check_room: Callable[[Path], None]) -> Path:
    """`check_room` gets the folder with its config, before any weights are fetched."""
    folder = _fetch(
        hub, ["config.json", "adapter_config.json", *(["*.py"] if options.trust else [])]
    )
    if not describes_model(folder):
        raise InspectError(f"{hub} has no config.json from which a known library builds a model.")
    if not options.fake:
        check_room(folder)
        for weights in ("*model*.safetensors*", "*model*.bin*"):
            _fetch(hub, [weights], without=_OTHER_VARIANTS)
            if any(folder.glob(weights)):
                break
    return folder


def _fetch(hub: Hub, patterns: list[str], without: list[str] | None = None) -> Path:
    with _client() as client, failing_as(f"Cannot download {hub}"):
        return Path(
            client.snapshot_download(
                hub.repo, revision=hub.revision, allow_patterns=patterns, ignore_patterns=without
            )
        )


@contextmanager
def _client() -> Iterator[Any]:
    """The library, with its progress bars only on a terminal."""
    try:
        client, utilities = import_module("huggingface_hub"), import_module("huggingface_hub.utils")
    except ImportError as error:
        raise InspectError("The hub needs `pip install huggingface_hub`.") from error
    hidden = not sys.stderr.isatty() and not utilities.are_progress_bars_disabled()
    if hidden:
        utilities.disable_progress_bars()
    try:
        yield client
    finally:
        if hidden:
            utilities.enable_progress_bars()
