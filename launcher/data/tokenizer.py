"""Loads tokenizers: raw bytes, or any Hugging Face tokenizer. Both are stored as a `tokenizer.json`."""

import hashlib
import json
from functools import cached_property
from itertools import takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

from launcher.problems import Refusal, brief
from launcher.store.huggingface.hub import ONLINE, HubAccess, find_file

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# The library ignores keys of "model" that it does not know, so our notes can travel inside its file.
_NOTES = "gptlaunch"


class Tokenizer:
    def __init__(
        self, name: str, definition: dict[str, Any], end_token: str | None = None, begin_token: str | None = None
    ) -> None:
        notes = definition["model"].get(_NOTES, {})
        self.name: str = notes.get("name", name)
        # Truncation or padding would change the text silently.
        self._definition: dict[str, Any] = {**definition, "truncation": None, "padding": None}
        self._wanted_end = end_token or notes.get("end_token")
        self._wanted_begin = begin_token
        # A saved tokenizer reads text as it did then. Up to 0.3 it added no BOS, and took special tokens.
        self._noted_begin_ids: list[int] | None = notes.get("begin_ids", []) if notes else None
        self.takes_special_tokens: bool = notes.get("special_tokens", True) if notes else False

    @property
    def is_bytes(self) -> bool:
        return self.name == "bytes"

    @cached_property
    def library(self) -> Any:
        from tokenizers import Tokenizer as Library

        try:
            library = Library.from_str(json.dumps(self._definition))
        except Exception as error:  # The library raises nothing more specific.
            raise Refusal(f"The tokenizer {self.name} cannot be loaded ({error}). Download or copy it again.") from None
        # With this, the library reads the spelling of a special token as ordinary text.
        library.encode_special_tokens = not self.takes_special_tokens
        return library

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids: dict[str, int] = self.library.get_vocab()
        return ids

    @cached_property
    def vocab(self) -> int:
        return 256 if self.is_bytes else max(self._ids.values()) + 1

    @cached_property
    def end_token(self) -> str | None:
        if self.is_bytes:
            return END_OF_TEXT
        known = (self._wanted_end, *_USUAL_ENDS)
        return next((token for token in known if token and self.library.token_to_id(token) is not None), None)

    @cached_property
    def end_id(self) -> int | None:
        if self.is_bytes:
            return 255
        return None if self.end_token is None else int(self.library.token_to_id(self.end_token))

    @cached_property
    def begin_ids(self) -> list[int]:
        """Return the tokens that the tokenizer puts before every text, such as Llama's BOS."""
        if self._noted_begin_ids is not None:
            return self._noted_begin_ids
        if self.is_bytes:
            return []
        sample = self.library.encode("a")
        added = [
            token for token, _ in takewhile(itemgetter(1), zip(sample.ids, sample.special_tokens_mask, strict=True))
        ]
        declared = self.library.token_to_id(self._wanted_begin or "")
        if not added and declared is not None:
            return [declared]
        return added

    def describe_beginning(self) -> str:
        tokens = [f"{self.library.id_to_token(token)} (id {token})" for token in self.begin_ids]
        return " and ".join(tokens) or "no token"

    def encode(self, texts: list[str]) -> list[Any]:
        """Return the library's encoding of each text, without any token added."""
        return list(self.library.encode_batch_fast(texts, add_special_tokens=False))

    def describe_end(self) -> str:
        return f"{self.end_token} (id {self.end_id})"

    @cached_property
    def identity(self) -> str:
        """Return a hash that is equal for two tokenizers that give their tokens the same ids."""
        vocabulary = "bytes" if self.is_bytes else [(token, self._ids[token]) for token in sorted(self._ids)]
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]

    def to_bytes(self) -> bytes:
        notes: dict[str, Any] = {"name": self.name, "end_token": self.end_token}
        notes |= {"begin_ids": self.begin_ids, "special_tokens": self.takes_special_tokens}
        model = {**self._definition["model"], _NOTES: notes}
        return json.dumps({**self._definition, "model": model}).encode()


def byte_tokenizer() -> Tokenizer:
    """Return the tokenizer whose ids are UTF-8 bytes. Byte 255, which UTF-8 never uses, ends a text."""
    # ASCII is spelt as itself, so that one stray byte from a model spoils only its own character when decoded.
    vocab = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(255)} | {END_OF_TEXT: 255}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 255, "content": END_OF_TEXT, "special": True, **flags}],
        **dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor")),
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    return Tokenizer("bytes", definition)


def load_tokenizer(
    source: str, hub: HubAccess = ONLINE, *, end_token: str | None = None, takes_special_tokens: bool | None = None
) -> Tokenizer:
    tokenizer = byte_tokenizer() if source == "bytes" else find_tokenizer(source, hub, end_token=end_token)
    if tokenizer is None:
        raise Refusal(f"{source} has no tokenizer.json. Save it with a fast tokenizer's save_pretrained.")
    if takes_special_tokens is not None:
        tokenizer.takes_special_tokens = takes_special_tokens
    if end_token and tokenizer.end_token != end_token:
        raise Refusal(f"The tokenizer {source} has no token {brief(end_token)}. Give --eot one of its own.")
    return tokenizer


def saved_tokenizer(path: Path) -> Tokenizer | None:
    """Load a run's tokenizer, or return None. A run on token files that did not name theirs has saved none."""
    return load_tokenizer(str(path)) if path.exists() else None


def find_tokenizer(source: str, hub: HubAccess = ONLINE, *, end_token: str | None = None) -> Tokenizer | None:
    is_file = source.startswith("/") and Path(source).is_file()
    path = Path(source) if is_file else find_file(source, "tokenizer.json", hub)
    if path is None:
        return None
    begin = end = None
    if not is_file:
        begin, end = _declared_tokens(source, hub)
    elif path.name == "tokenizer.json":
        begin, end = _declared_tokens(str(path.parent), hub)
    try:
        return Tokenizer(source, json.loads(path.read_bytes()), end_token or end, begin)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(f"{path} is not a Hugging Face tokenizer.json. Name that file, or its folder.") from None


def _declared_tokens(source: str, hub: HubAccess) -> tuple[str | None, str | None]:
    """Return the tokens with which the source's `tokenizer_config.json` has a text begin and end."""
    path = find_file(source, "tokenizer_config.json", hub)
    if path is None:
        return None, None
    try:
        config = json.loads(path.read_bytes())
        declared = (config.get("bos_token") if config.get("add_bos_token") else None, config.get("eos_token"))
        begin, end = (token["content"] if isinstance(token, dict) else token for token in declared)
    except (ValueError, KeyError, AttributeError):
        raise Refusal(f"{path} is damaged. Download or copy it again, or remove it.") from None
    return begin, end
