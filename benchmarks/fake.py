"""`trace --fake` on folders that hold only the config of a very large model.

python -m benchmarks.fake
"""

import json
import tempfile
from pathlib import Path

from benchmarks.processes import run


def llama(layers, width, inner, heads, key_heads, vocabulary, family="Llama"):
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }


CONFIGS = {
    "Llama 7B": llama(32, 4096, 11008, 32, 32, 32000),
    "Llama 70B": llama(80, 8192, 28672, 64, 8, 32000),
    "Llama 405B": llama(126, 16384, 53248, 128, 8, 128256),
    "Mixtral 8x7B": llama(32, 4096, 14336, 32, 8, 32000, "Mixtral"),
}


def measure(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return run("-m", "modinspect", "trace", folder, "--fake")


def main():
    start, _ = measure(CONFIGS["Llama 7B"] | {"num_hidden_layers": 1})
    print(f"One layer, so mostly imports: {start:.1f} s")
    for name, config in CONFIGS.items():
        seconds, megabytes = measure(config)
        layers = config["num_hidden_layers"]
        each = (seconds - start) / (layers - 1) * 1000
        print(
            f"  {name:14}{layers:4} layers{seconds:7.1f} s{megabytes:6.0f} MB{each:6.0f} ms a layer"
        )


if __name__ == "__main__":
    main()
