"""sentence-transformers: a folder of modules, run in a row on a dict of features."""

import json
import re
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from modinspect.errors import Refused
from modinspect.formats.folders import usual_files
from modinspect.formats.hub_folder import CONFIG
from modinspect.report.inventory import Inventory
from modinspect.runtime.libraries.library import (
    Library,
    Pretrained,
    failing_as,
    forward_arguments,
    quiet,
)
from modinspect.runtime.libraries.transformers import Transformers
from modinspect.runtime.model.specs import BATCH, LENGTH, Spec, Specs
from modinspect.settings.options import Options
from modinspect.text import some

_MODULES = "modules.json"
# Settings and the tokenizer, and the folders of the later modules, such as 1_Pooling.
_OWN_FILES = r"(?!data_)[^/]+\.(json|txt|model)|\d+_\w+/.+"


class SentenceTransformers(Library):
    name = "sentence-transformers"
    packages = ("sentence_transformers",)

    def builds(self, folder: Path, options: Options) -> bool:
        """The library cannot build from configs alone. Then transformers gives the encoder."""
        loadable = not (options.fake or options.init) and any(folder.glob("tokenizer*"))
        return (folder / _MODULES).is_file() and (
            not (folder / CONFIG).is_file() or (loadable and bool(find_spec(self.packages[0])))
        )

    def build(self, folder: Path, options: Options) -> Any:
        kinds = [str(module.get("type")) for module in _modules(folder)]
        strangers = [kind for kind in kinds if kind.partition(".")[0] not in self.packages]
        if strangers and not options.trust:
            raise Refused(
                f"{folder / _MODULES} asks to run its own code ({some(strangers)}). "
                "If you trust it, add --trust."
            )
        failing = failing_as(f"sentence-transformers could not load {folder}")
        with quiet(Transformers().imported()), failing:
            return self.imported().SentenceTransformer(
                str(folder), device="cpu", local_files_only=True, trust_remote_code=options.trust
            )

    def other_files(self, names: Collection[str], folder: str) -> list[str]:
        if folder or _MODULES not in names or not find_spec(self.packages[0]):
            return []
        return [name for name in names if re.fullmatch(_OWN_FILES, name)]

    def weight_folders(self, folder: Path) -> list[Path]:
        folders = (folder / str(module.get("path", "")) for module in _modules(folder))
        return [each for each in folders if usual_files(each)]

    def load(self, folder: Path, stored: Inventory, options: Options) -> Pretrained:
        # The library does not say how the encoder's weights fitted, so transformers is asked.
        encoder, transformers = self.weight_folders(folder)[0], Transformers()
        if transformers.builds(encoder, options):
            fitted = transformers.load(encoder, stored, options)
            return replace(fitted, module=self.build(folder, options))
        return Pretrained(self.build(folder, options))

    def described_inputs(self, model: Any) -> list[Specs]:
        if not hasattr(model, "tokenize"):
            return []
        features = forward_arguments(model)[0]
        names = ("input_ids", "attention_mask")
        return [tuple(Spec(f"{features}.{name}", (BATCH, LENGTH), "int64") for name in names)]

    def token_ids(self, model: Any) -> range | None:
        encoder = next(filter(Transformers().owns, model.modules()), None)
        return None if encoder is None else Transformers().token_ids(encoder)


def _modules(folder: Path) -> list[dict[str, Any]]:
    with failing_as(f"{folder / _MODULES} cannot be read"):
        return [dict(module) for module in json.loads((folder / _MODULES).read_bytes())]
