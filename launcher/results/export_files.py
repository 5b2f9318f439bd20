"""Builds an export's files other than the weights: the config, the tokenizer, and what came with the base model."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.data.tokenizer import Tokenizer
from launcher.problems import Refusal
from launcher.store.checkpoints.reader import Checkpoint
from launcher.store.huggingface.base_model import COMPANIONS, BaseModel
from launcher.store.huggingface.model_folder import CONFIG

_TOKENIZER_CONFIG = "tokenizer_config.json"


def describing_files(checkpoint: Checkpoint, tokenizer: Tokenizer | None, dtype: str) -> dict[str, bytes]:
    job, base = checkpoint.job, BaseModel.read(checkpoint.path)
    config = _model_config(checkpoint, base)
    end_of_text = tokenizer.end_id if tokenizer else None
    # transformers 5 reads the first of the two names for the type, and 4 the second.
    config |= {"bos_token_id": end_of_text, "eos_token_id": end_of_text, "dtype": dtype, "torch_dtype": dtype}
    if tokenizer and tokenizer.begin_ids:
        config["bos_token_id"] = tokenizer.begin_ids[0]
    if version := _first_to_read_yarn(config):
        config["transformers_version"] = f"{version}.0"
    if base:
        config |= base.for_training
    files = {}
    if base and _has_same_tokens(base, tokenizer):
        config |= base.token_ids
        files = {name: base.files[name].encode() for name in COMPANIONS if name in base.files}
    files[CONFIG] = _as_json(config)
    if tokenizer:
        files["tokenizer.json"] = tokenizer.to_bytes()
        stated = json.loads(files.get(_TOKENIZER_CONFIG, b"{}"))
        if base and base.tokenizer is None:
            # The base model's tokenizer class reads other files than a tokenizer.json.
            stated.pop("tokenizer_class", None)
        files[_TOKENIZER_CONFIG] = _as_json(_tokenizer_config(tokenizer, stated, job.max_positions))
    return files


def advise_on_export(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> Iterator[str]:
    base = BaseModel.read(checkpoint.path)
    if base and base.files and not _has_same_tokens(base, tokenizer):
        yield f"The run has another tokenizer than {base.name}, so its {', '.join(base.files)} are left out."
    config = _model_config(checkpoint, base)
    if version := _first_to_read_yarn(config):
        yield f"Load this model with transformers {version} or newer. Some older ones misread its YaRN scaling."
    has_own_tokenizer = base is not None and tokenizer is not None and base.tokenizer == tokenizer.identity
    if tokenizer and not has_own_tokenizer and config["model_type"] == "qwen2":
        yield (
            "transformers 5's AutoTokenizer treats the tokenizer of any qwen2 model as Qwen's. "
            f"Unless the run's tokenizer ({tokenizer.name}) is Qwen's, load it with PreTrainedTokenizerFast."
        )


def _first_to_read_yarn(config: Mapping[str, Any]) -> str | None:
    """Return the version from which every transformers reads the config's YaRN scaling as it was trained.

    Up to 4.50 they ignore the original length, and up to 4.55 they take the factor from the two lengths. A config that
    suits them all lacks that length, which vLLM and llama.cpp require.
    """
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") != "yarn":
        return None
    stretched = scaling["factor"] * scaling["original_max_position_embeddings"]
    return "4.51" if stretched == config["max_position_embeddings"] else "4.56"


def _model_config(checkpoint: Checkpoint, base: BaseModel | None) -> dict[str, Any]:
    job = checkpoint.job
    try:
        return job.model_spec.huggingface_config(job.dropout, base.model_type if base else None)
    except ValueError as reason:
        raise Refusal(
            f"{checkpoint.path} cannot be written in Hugging Face's format, which export, eval and generate need: "
            f"{reason}. Its validation loss is in `gptlaunch report`."
        ) from None


def _has_same_tokens(base: BaseModel, tokenizer: Tokenizer | None) -> bool:
    if base.tokenizer is None:
        # The base had no tokenizer.json. Assume that the run was given the base's tokenizer, unless it uses bytes.
        return tokenizer is None or not tokenizer.is_bytes
    return tokenizer is not None and base.tokenizer == tokenizer.identity


def _tokenizer_config(tokenizer: Tokenizer, stated: Mapping[str, Any], positions: int) -> Mapping[str, Any]:
    if "tokenizer_class" in stated:
        return stated
    begin_ids = tokenizer.begin_ids
    begin_token = tokenizer.library.id_to_token(begin_ids[0]) if begin_ids else tokenizer.end_token
    return {
        # A family's own class would rebuild the tokenizer its own way, whatever tokenizer.json says.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": positions,
        "model_input_names": ["input_ids", "attention_mask"],
        "bos_token": begin_token,
        "eos_token": tokenizer.end_token,
        **stated,
    }


def _as_json(document: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(document, indent=2)}\n".encode()
