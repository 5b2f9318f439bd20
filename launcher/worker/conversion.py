"""Turns what a script has saved into a folder that transformers loads, in the command's own process.

A model or an adapter that needs no change is copied, without importing torch.
"""

import contextlib
import fnmatch
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from launcher.problems import Refusal
from launcher.store.scripts.result import (
    ADAPTER_CONFIG,
    FSDP_SHARDS,
    FSDP_WHOLE,
    WEIGHT_FILES,
    ZERO_TAG,
    SavedModel,
    checksum_of_weights,
)

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_BESIDE_WEIGHTS = (
    *("generation_config.json", "*processor_config.json", "chat_template.*", "tokenizer*", "*.model", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
)
_OF_WEIGHTS = ("config.json", ADAPTER_CONFIG, *WEIGHT_FILES, "modeling_*.py", "configuration_*.py")


def base_of(saved: SavedModel) -> str:
    """Return the model that an adapter belongs to. Its config may name a folder by a relative path."""
    try:
        named = json.loads((saved.files / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        raise Refusal(f"{saved.files / ADAPTER_CONFIG} is not PEFT's config. Save the adapter again.") from None
    if not (saved.origin or named):
        raise Refusal(f"{saved.path} is an adapter of a model that was never saved, so it cannot be used.")
    if named and not str(saved.origin).endswith(f"/{os.path.basename(os.path.normpath(named))}"):
        return str(named)
    if saved.origin_checksum not in (None, checksum_of_weights(Path(str(saved.origin)))):
        raise Refusal(
            f"{saved.origin} is gone, or has other weights than {saved.path} was trained on. Put that model back, or "
            "name the adapter's own folder to use it with the model as it is now."
        )
    return str(saved.origin)


def write_model(saved: SavedModel, out: Path, *, merges: bool, dtype: str | None, links: bool = False) -> list[str]:
    """Fill the empty folder `out`, with links in place of copies if `links` is set. Return any warnings."""
    is_rewritten = saved.is_sharded or dtype or (merges and saved.is_adapter)
    if is_rewritten:
        with _explaining(saved):
            _rewrite(saved, out, merges, dtype)
    for file in saved.files.iterdir():
        patterns = _BESIDE_WEIGHTS if is_rewritten else (*_BESIDE_WEIGHTS, *_OF_WEIGHTS)
        if file.is_file() and any(fnmatch.fnmatch(file.name, pattern) for pattern in patterns):
            (out / file.name).unlink(missing_ok=True)
            if links and file.name != ADAPTER_CONFIG:
                (out / file.name).symlink_to(file)
            else:
                shutil.copyfile(file, out / file.name)
    if (out / ADAPTER_CONFIG).exists():
        base = {"base_model_name_or_path": base_of(saved)}
        (out / ADAPTER_CONFIG).write_text(json.dumps(json.loads((out / ADAPTER_CONFIG).read_bytes()) | base, indent=2))
    return _add_tokenizer(saved, out)


def _add_tokenizer(saved: SavedModel, out: Path) -> list[str]:
    if any(out.glob("tokenizer*")):
        return []
    origin = base_of(saved) if saved.is_adapter else saved.origin
    # Without its files, transformers would make up an empty tokenizer.
    if origin and (not Path(origin).is_dir() or any(Path(origin).glob("tokenizer*"))):
        with contextlib.suppress(Exception):
            _transformers().AutoTokenizer.from_pretrained(origin, trust_remote_code=False).save_pretrained(out)
            return [f"The script saved no tokenizer, so that of {origin} is taken."]
    return ["The script saved no tokenizer, so the model has none."]


def _transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def _explaining(saved: SavedModel) -> Iterator[None]:
    try:
        # DeepSpeed prints its progress where the JSON goes.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ModuleNotFoundError as error:
        raise Refusal(f"{saved.path} needs {error.name}. Install it with `pip install {error.name}`.") from None
    except Refusal:
        raise
    except Exception as error:  # The libraries pass on any error of the files that they read.
        reason = " ".join(str(error).split())[:300]
        raise Refusal(f"{saved.path} cannot be turned into a model: {reason}") from None


def _rewrite(saved: SavedModel, out: Path, merges: bool, dtype: str | None) -> None:
    import torch

    source = base_of(saved) if saved.is_adapter else str(saved.files)
    config = _transformers().AutoConfig.from_pretrained(source, trust_remote_code=False)
    kind = _class_of(saved, config)
    # The sum of a weight and its adapter is rounded once, at the end.
    loading: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    if saved.is_sharded and not saved.is_adapter:
        model, report = kind.from_pretrained(None, config=config, state_dict=_gathered(saved.path), **loading)
    else:
        model, report = kind.from_pretrained(source, **loading)
    if saved.is_adapter:
        model = _with_adapter(model, saved)
    else:
        _refuse_if_missing(saved, report["missing_keys"])
    if saved.is_adapter and merges:
        model = model.merge_and_unload(safe_merge=True)
    if dtype:
        model = model.to(getattr(torch, _DTYPES[dtype]))
    model.save_pretrained(out)


def _class_of(saved: SavedModel, config: Any) -> Any:
    transformers = _transformers()
    if saved.is_adapter:
        task = json.loads((saved.files / ADAPTER_CONFIG).read_bytes()).get("task_type")
        heads = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "CAUSAL_LM": "CausalLM"}
        if task in heads:
            return getattr(transformers, f"AutoModelFor{heads[task]}")
    names = [name for name in config.architectures or () if hasattr(transformers, name)]
    return getattr(transformers, names[0] if names else "AutoModelForCausalLM")


def _with_adapter(base: Any, saved: SavedModel) -> Any:
    import peft

    weights = _gathered(saved.path) if saved.is_sharded else peft.load_peft_weights(str(saved.path), device="cpu")
    _resize_embeddings(base, weights)
    if not saved.is_sharded:
        return peft.PeftModel.from_pretrained(base, saved.path)
    model = peft.get_peft_model(base, peft.PeftConfig.from_pretrained(str(saved.files)))
    if any(".default" in name for name in weights):
        weights = peft.get_peft_model_state_dict(model, weights)
    _refuse_if_missing(saved, peft.get_peft_model_state_dict(model).keys() - weights.keys())
    peft.set_peft_model_state_dict(model, weights)
    return model


def _resize_embeddings(base: Any, weights: dict[str, Any]) -> None:
    """Give the base as many tokens as the adapter has, since a script may have added some."""
    table = base.get_input_embeddings()
    place = next(name for name, module in base.named_modules() if module is table)
    rows = [len(weight) for name, weight in weights.items() if f"{place}." in name and name.endswith(".weight")]
    if rows and rows[0] != table.num_embeddings:
        base.resize_token_embeddings(rows[0], mean_resizing=False)


def _refuse_if_missing(saved: SavedModel, names: Iterable[str]) -> None:
    if missing := sorted(names):
        raise Refusal(f"{saved.path} lacks the weights {missing[0]}. Name another checkpoint.")


def _gathered(checkpoint: Path) -> dict[str, Any]:
    """Return the whole weights of one of the Trainer's ZeRO or FSDP checkpoints."""
    import torch

    if (checkpoint / ZERO_TAG).is_file():
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        return dict(get_fp32_state_dict_from_zero_checkpoint(str(checkpoint)))
    if not (checkpoint / FSDP_SHARDS).is_dir():
        return dict(torch.load(checkpoint / FSDP_WHOLE, map_location="cpu", weights_only=True))
    from torch.distributed import checkpoint as shards

    stored: Any = shards.FileSystemReader(checkpoint / FSDP_SHARDS).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
    weights = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
    shards.load(weights, checkpoint_id=checkpoint / FSDP_SHARDS, no_dist=True)  # type: ignore[attr-defined]
    return {name.removeprefix("model."): weight for name, weight in weights.items()}
