"""Holds the scripts that the benchmarks rehearse, and writes the configs of their models."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_MODELS = {
    "mistral-7b": ("mistral", (4096, 14336, 32, 32, 32000), {"sliding_window": 4096}),
    "mixtral-small": ("mixtral", (1024, 2048, 4, 8, 32000), {"num_local_experts": 8}),
    "llama-3.2-1b": ("llama", (2048, 8192, 16, 32, 128256), {"tie_word_embeddings": True}),
    "llama-3.2-3b": ("llama", (3072, 8192, 28, 24, 128256), {"tie_word_embeddings": True}),
    "llama-3.1-8b": ("llama", (4096, 14336, 32, 32, 128256), {}),
    "llama-3.1-70b": ("llama", (8192, 28672, 80, 64, 128256), {}),
}


def write_models(folder: Path) -> None:
    for name, (family, sizes, rest) in _MODELS.items():
        config = {"model_type": family, **dict(zip(_KEYS, sizes, strict=True)), "num_key_value_heads": 8, **rest}
        config |= {"max_position_embeddings": 32768, "torch_dtype": "bfloat16"}
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))


def rehearse(folder: Path, *arguments: object) -> dict:
    command = [sys.executable, "-m", "launcher", "rehearse", "--json", *map(str, arguments)]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)
