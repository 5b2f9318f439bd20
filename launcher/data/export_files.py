"""The files of an export beside its weights: the config, the tokenizer, and what came with the base model."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.data.tokenizer import Tokenizer
from launcher.problems import Refusal
from launcher.store.base_model import COMPANIONS, BaseModel
from launcher.store.checkpoint import Checkpoint
from launcher.store.huggingface import CONFIG

_TOKENIZER_CONFIG = "tokenizer_config.json"


def describing_files(checkpoint: Checkpoint, tokenizer: Tokenizer | None, dtype: str) -> dict[str, bytes]:
    job, base = checkpoint.job, BaseModel.read(checkpoint.path)
    try:
        config = job.model_spec.huggingface_config(job.dropout, base.model_type if base else None)
    except ValueError as reason:
        raise Refusal(f"{checkpoint.path} cannot be written in Hugging Face's format: {reason}.") from None
    end_of_text = tokenizer.end_id if tokenizer else None
    # transformers 5 reads the first of the two names for the type, and 4 the second.
    config |= {"bos_token_id": end_of_text, "eos_token_id": end_of_text, "dtype": dtype, "torch_dtype": dtype}
    files = {}
    if base and _has_same_tokens(base, tokenizer):
        config |= base.token_ids
        files = {name: base.files[name].encode() for name in COMPANIONS if name in base.files}
    files[CONFIG] = _as_json(config)
    if tokenizer:
        files["tokenizer.json"] = tokenizer.to_bytes()
        stated = json.loads(files.get(_TOKENIZER_CONFIG, b"{}"))
        files[_TOKENIZER_CONFIG] = _as_json(_tokenizer_config(tokenizer, stated, job.max_positions))
    return files


def advise_on_export(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> Iterator[str]:
    base = BaseModel.read(checkpoint.path)
    if base and base.files and not _has_same_tokens(base, tokenizer):
        yield f"The run has another tokenizer than {base.name}, so its {', '.join(base.files)} are left out."


def _has_same_tokens(base: BaseModel, tokenizer: Tokenizer | None) -> bool:
    """A model that came without a tokenizer is taken to have been given its own."""
    return base.tokenizer is None or (tokenizer is not None and base.tokenizer == tokenizer.identity)


def _tokenizer_config(tokenizer: Tokenizer, stated: Mapping[str, Any], positions: int) -> Mapping[str, Any]:
    if "tokenizer_class" in stated:
        return stated
    return {
        # A family's own class would rebuild the tokenizer in its image, whatever tokenizer.json says.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": positions,
        "model_input_names": ["input_ids", "attention_mask"],
        "bos_token": tokenizer.end_token,
        "eos_token": tokenizer.end_token,
        **stated,
    }


def _as_json(document: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(document, indent=2)}\n".encode()
