"""PEFT: an adapter goes on the base model, with the head of the task that it was trained for."""

import re
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from modinspect.compare.mismatch import mismatch_between
from modinspect.errors import InspectError
from modinspect.formats.hub_folder import ADAPTER_CONFIG, read_config
from modinspect.report.inventory import Inventory
from modinspect.runtime.libraries.library import Base, Library, Pretrained, failing_as
from modinspect.settings.options import Options

_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
# Settings of the base that were changed for training, and the stored tensor whose rows tell each.
_TOLD_BY_ROWS = {
    "num_labels": r"\.(score|classifier|(classifier|classification_head)\.out_proj)\.weight$",
    "vocab_size": r"\.(embed_tokens|wte|word_embeddings|shared)(\.base_layer)?\.weight$",
}


class Peft(Library):
    name = "peft"
    packages = ("peft",)

    def builds(self, folder: Path, options: Options) -> bool:
        return (folder / ADAPTER_CONFIG).is_file()

    def base_of(self, folder: Path, stored: Inventory | None) -> Base:
        config = read_config(folder / ADAPTER_CONFIG)
        source = str(config.get("base_model_name_or_path") or "")
        if not source or (Path(source) / ADAPTER_CONFIG).exists():
            raise InspectError(
                f"{folder / ADAPTER_CONFIG} names no base model to put the adapter on."
            )
        init: dict[str, Any] = {}
        without_task = config.get("auto_mapping") or {}
        if cls := _TASK_CLASSES.get(str(config.get("task_type"))):
            init["architectures"] = [cls]
        elif str(without_task.get("parent_library")).startswith("transformers."):
            init["architectures"] = [without_task["base_model_class"]]
        for entry in stored.entries if init and stored else ():
            for name, pattern in _TOLD_BY_ROWS.items():
                if entry.shape and re.search(pattern, entry.name):
                    init[name] = entry.shape[0]
        return Base(source, config.get("revision"), init)

    def adapt(self, base: nn.Module, folder: Path, stored: Inventory | None) -> Pretrained:
        peft = self.imported()
        # PEFT only warns of keys that do not fit. They are reported as a mismatch here.
        with failing_as(f"PEFT could not load {folder}"), warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_pretrained(folder)
            config.inference_mode = False
            if stored is None:
                return Pretrained(peft.get_peft_model(base, config))
            trainable = not config.is_prompt_learning  # PEFT refuses it for those
            model = peft.PeftModel.from_pretrained(
                base, folder, is_trainable=trainable, torch_device="cpu"
            )
            wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        held = {entry.name: entry.shape or () for entry in stored.entries if not entry.alias_of}
        missing = {name: tuple(t.shape) for name, t in wanted.items() if name not in held}
        known = wanted.keys() | model.state_dict().keys()
        spare = {name: shape for name, shape in held.items() if name not in known}
        return Pretrained(model, mismatch_between(spare, missing))

    def wrapped(self, module: Any) -> Any:
        return module.get_base_model() if hasattr(type(module), "get_base_model") else module
