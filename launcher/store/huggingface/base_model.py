"""Keeps what came with a Hugging Face model besides its weights, so that an export can give it back.

`base_model.json` lies in the run folder and in each checkpoint, since the model's own folder may be gone by then.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from launcher.job.sources import parse_json
from launcher.job.textfile import read_text_file
from launcher.migrations import Format
from launcher.problems import Refusal

BASE_MODEL = "base_model.json"
# These files mean something only beside the model's own tokenizer.
COMPANIONS = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_LARGEST_BYTES = 16 * 2**20
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FOR_TRAINING = ("router_aux_loss_coef",)


def read_companion(path: Path) -> str:
    text = read_text_file(path, "model's file", _LARGEST_BYTES)
    if path.suffix == ".json":
        parse_json(text, path)
    return text


class BaseModel(NamedTuple):
    name: str
    model_type: str
    token_ids: dict[str, Any]
    # Its tokenizer's identity, if it has one.
    tokenizer: str | None
    # The text of each of the COMPANIONS that it has.
    files: dict[str, str]
    # Keys of its config that matter only when transformers trains it.
    for_training: Mapping[str, Any] = {}

    @classmethod
    def of(cls, name: str, config: Mapping[str, Any], tokenizer: str | None, texts: dict[str, str]) -> Self:
        token_ids = {key: config[key] for key in _TOKEN_IDS if key in config}
        for_training = {key: config[key] for key in _FOR_TRAINING if key in config}
        return cls(name, config["model_type"], token_ids, tokenizer, texts, for_training)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / BASE_MODEL
        if not path.exists():
            return None
        try:
            document = json.loads(path.read_bytes())
            Format.BASE_MODEL.require(document["format"], path)
            return cls(**{field: document[field] for field in cls._fields if field in document})
        except (ValueError, KeyError, TypeError):
            raise Refusal(f"{path} is not as gptlaunch wrote it. Restore it, or use an earlier checkpoint.") from None

    def to_bytes(self) -> bytes:
        return json.dumps({"format": Format.BASE_MODEL.version, **self._asdict()}, indent=2).encode()
