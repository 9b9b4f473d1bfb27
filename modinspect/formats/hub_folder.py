"""Whether a folder describes a model that transformers, timm or PEFT can build."""

import json
from pathlib import Path
from typing import Any

from modinspect.errors import InspectError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_TIMM_KEYS = {"architecture", "pretrained_cfg"}


def describes_model(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).is_file():
        return True
    if not (folder / CONFIG).is_file():
        return False
    keys = read_config(folder / CONFIG).keys()
    return not keys.isdisjoint(("model_type", "architectures")) or keys >= _TIMM_KEYS


def is_timm(folder: Path) -> bool:
    keys = read_config(folder / CONFIG).keys()
    return keys >= _TIMM_KEYS and "model_type" not in keys


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InspectError(f"{path} is not valid JSON: {error}.") from error
    return config if isinstance(config, dict) else {}
