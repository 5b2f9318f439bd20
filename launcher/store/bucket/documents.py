"""Reads and writes the JSON documents that only a store has. One version covers them and the layout of the prefix."""

import json
from typing import Any

from launcher.migrations import Format
from launcher.problems import Refusal
from launcher.store.objects import Bucket


def encoded(**values: Any) -> bytes:
    return json.dumps({"format": Format.STORE.version, **values}).encode()


def decoded(content: bytes, where: object) -> dict[str, Any]:
    try:
        document = dict(json.loads(content))
        Format.STORE.require(document.pop("format"), where)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Refusal(f"{where} is not as gptlaunch wrote it. Restore it, or remove it.") from None
    return document


def read_document(bucket: Bucket, key: str) -> dict[str, Any] | None:
    content = bucket.read(key)
    return None if content is None else decoded(content, f"{bucket.url}/{key}")
