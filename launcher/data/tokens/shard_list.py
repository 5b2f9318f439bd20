"""Lists the token files that the ranks read as one, in `data/ID.shards.json`. Thousands would swamp `job.json`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.migrations import Format
from launcher.problems import Failure
from launcher.store.files import write_whole

SUFFIX = ".shards.json"


class Shard(NamedTuple):
    file: str
    dtype: str
    # The size of its header.
    offset: int
    tokens: int
    # A hash of sampled blocks that come to `sampled_bytes`.
    fingerprint: str
    sampled_bytes: int
    # A CRC of its first tokens, which is cheap enough to check whenever it is opened.
    beginning: int


def write_shard_list(path: Path, shards: Sequence[Shard]) -> None:
    path.parent.mkdir(exist_ok=True)
    document = {"format": Format.SHARD_LIST.version, "columns": Shard._fields, "shards": shards}
    write_whole(path, json.dumps(document).encode())


def read_shard_list(path: Path) -> list[Shard]:
    try:
        document = json.loads(path.read_bytes())
        Format.SHARD_LIST.require(document["format"], path)
        return [Shard(*row) for row in document["shards"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise Failure(f"{path} is gone or damaged. `gptlaunch run --resume auto` writes it again.") from None
