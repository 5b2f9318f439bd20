"""Turns `--data` into what a Megatron script can read, or says why it cannot."""

from collections.abc import Sequence
from pathlib import Path

from launcher.data.locate import SYNTHETIC, DataSource, Reading, locate
from launcher.data.tokens.megatron import TokenFile
from launcher.job.values import split_weight
from launcher.problems import Refusal

_READ_IN_2020 = (".json", ".jsonl", ".csv", ".tsv")


def data_for_megatron(values: Sequence[str], style: str, token_dtype: str | None) -> list[str]:
    if style == "megatron-2020":
        return [_corpus_of_2020(value) for value in values]
    sources = [locate(value, Reading("--data", token_dtype)) for value in values]
    if any(source.label == SYNTHETIC for source in sources):
        if style == "megatron-lm" and len(sources) == 1:
            return [SYNTHETIC]
        raise Refusal("--data synthetic goes only with --script-args megatron-lm, and by itself. Name token files.")
    files = [_token_files(source) for source in sources]
    if sum(map(len, files)) == 1:
        return [str(files[0][0].path)]
    is_weighted = any(source.weight for source in sources)
    blend = []
    for source, shards in zip(sources, files, strict=True):
        # Weigh as the built-in trainer does: by size if no source has a weight, and otherwise 1 where it is missing.
        tokens = sum(shard.tokens for shard in shards)
        weight = (source.weight or 1) if is_weighted else tokens
        blend += [f"{shard.path}:{weight * shard.tokens / tokens:.15g}" for shard in shards]
    return blend


def _token_files(source: DataSource) -> tuple[TokenFile, ...]:
    if not source.shards:
        raise Refusal(f"Megatron reads token files, and --data {source.label} is text. Run `gptlaunch prepare` on it.")
    if unread := [path for path in source.left_out if path.suffix == ".npy"]:
        raise Refusal(f"Megatron cannot read {unread[0]}. Prepare its text again, or name only the .bin files.")
    if others := [*(shard.path for shard in source.held_out), *source.left_out]:
        raise Refusal(f"Megatron validates by --split, and would not get {others[0]}. Name only the training files.")
    for shard in source.shards:
        if shard.path.suffix != ".bin" or not shard.path.with_suffix(".idx").is_file():
            raise Refusal(
                f"Megatron needs a .bin with an .idx beside it, and {shard.path} is none. "
                "Make both from the text, with `gptlaunch prepare`."
            )
    return source.shards


def _corpus_of_2020(value: str) -> str:
    path, weight = split_weight(value)
    if weight is not None:
        raise Refusal(f"The Megatron of 2020 takes no weights. Give --data {path} without one.")
    if not (Path(path).is_file() and path.endswith(_READ_IN_2020)):
        raise Refusal(
            f"The Megatron of 2020 reads JSON or CSV files, and --data {path} is none. "
            "For a corpus that it knows by name, leave --data out and add `-- --train-data NAME`."
        )
    return path
