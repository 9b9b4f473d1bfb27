"""For how many of transformers' language models `params` shows the ties of the built model.

python -m benchmarks.ties

Each is built on the meta device with tied embeddings. Its config and its keys are saved as
save_pretrained saves them, with one element for each tensor.
"""

import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

import modinspect

TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")


def tied_model(name):
    cls = getattr(transformers, name)
    config = cls.config_class(architectures=[name])
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    with torch.device("meta"):
        return cls(config)


def verdict(model, folder):
    state = model.state_dict(keep_vars=True)
    names = Counter(map(id, state.values()))
    true = sorted(count for count in names.values() if count > 1)
    if not true:
        return "has no tie"
    kept = {key: state[key] for key in state if key not in model.all_tied_weights_keys}
    saved = revert_weight_conversion(model, kept)
    save_file({key: torch.zeros(1, 1) for key in saved}, Path(folder, "model.safetensors"))
    model.config.save_pretrained(folder)
    shown = sorted(len(group.names) for group in modinspect.params(folder).shared)
    return "all ties shown" if shown == true else "some shown" if shown else "none shown"


def main():
    constants.HF_HUB_OFFLINE = True  # some classes would fetch a kernel or a backbone
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    mappings = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS)
    counts = Counter()
    for name in sorted({name for mapping in mappings for name in mapping.values()}):
        try:
            model = tied_model(name)
        except Exception:
            counts["has no default config that builds"] += 1
            continue
        with TemporaryDirectory() as folder:
            result = verdict(model, folder)
        counts[result] += 1
        if result in ("some shown", "none shown"):
            print(f"{name}: {result}", flush=True)
    print(f"Of {counts.total()}: {dict(counts)}")


if __name__ == "__main__":
    main()
