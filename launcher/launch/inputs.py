"""What a job reads and where it writes: its data and tokenizer, its first weights, and its folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.data.dataset import GPT2_VOCAB, Dataset, check_lengths
from launcher.data.streams import Stream
from launcher.data.tokenizer import Tokenizer, load_tokenizer
from launcher.job.problems import Problem
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.launch.gather import Findings
from launcher.launch.start import Start, check_start
from launcher.store.checkpoint import list_checkpoints
from launcher.store.hub import NotDownloaded
from launcher.store.run_folder import RunFolder, new_run_path


def paths_read(job: Job, dataset: Dataset | None, start: Start) -> list[str]:
    files = [
        file.path
        for source in (dataset.sources if dataset else ())
        for file in (source.tokens, source.held_out)
        if file
    ]
    weights = [start.inputs.get("resume"), start.inputs.get("init_checkpoint"), *start.inputs.get("init_files", ())]
    return [str(path) for path in (*files, *weights, job.script, job.workdir) if str(path).startswith("/")]


def check_inputs(job: Job, start: Start, dataset: Dataset | None, streams: list[Stream]) -> Iterator[Problem]:
    yield from check_start(job, start)
    # Node 0 may have filled the folder already.
    if not job.node_rank:
        yield from _check_folders(job, start)
    if job.script:
        from launcher.launch.script import check_script_file

        yield from check_script_file(job)
    if dataset:
        yield from (*dataset.check(job), *check_lengths(job, streams))


def inspect_data(settings: Settings, start: Start, found: Findings, *, offline: bool) -> Dataset | None:
    if settings["script"]:
        settings.defaults.update(workdir=os.getcwd(), vocab=GPT2_VOCAB)
        return None
    name = settings["tokenizer"]
    if settings.origin("tokenizer") == "preset" and not settings["data"]:
        found.warnings.append(f"Without --data, the job reads the built-in text as bytes, not with {name}'s tokenizer.")
        name = None
        del settings.values["tokenizer"]
    is_inherited = start.tokenizer is not None and name == start.tokenizer.name
    # A preset's tokenizer gives way to the one that prepared data names.
    is_preset = not is_inherited and settings.origin("tokenizer") == "preset"

    def named() -> Tokenizer | None:
        return load_tokenizer(name, offline=offline) if name and not is_inherited else None

    with found.collecting():
        try:
            dataset = Dataset(settings["data"], None if is_preset else named(), start.tokenizer, named)
        except NotDownloaded:
            found.warnings.append(f"The tokenizer {name} is not downloaded, so this dry run cannot check the data.")
            return None
        if is_preset:
            del settings.values["tokenizer"]
        settings.defaults.update(vocab=dataset.vocab, tokenizer=dataset.tokenizer and dataset.tokenizer.name)
        if dataset.tokenizer is None and "vocab" not in settings:
            found.warnings.append(
                f"The token files do not name their tokenizer, so the vocabulary is GPT-2's {dataset.vocab}. "
                "Give --tokenizer, which an export will carry too, or --vocab."
            )
        return dataset
    return None


def choose_out(settings: Settings, start: Start) -> str:
    if start.in_place and start.history:
        return str(start.history.path)
    return str(settings["out"] or new_run_path())


def _check_folders(job: Job, start: Start) -> Iterator[Problem]:
    folder = RunFolder(job.out)
    if start.in_place:
        before = Job.from_json(folder.read_job())
        if folder.checkpoints(job) != folder.checkpoints(before):
            yield Problem(f"The run keeps its checkpoints in {folder.checkpoints(before)}. To move, give a new --out.")
        return
    if folder.path.exists() and not folder.path.is_dir():
        yield Problem(f"--out {job.out} is a file. Name a new folder.")
    elif folder.holds_run():
        yield Problem(f"{job.out} already holds a run. Continue it with --resume auto, or give another --out.")
    elif not folder.is_unused():
        yield Problem(f"--out {job.out} is not empty, and nothing is ever overwritten. Name a new folder.")
    # Continuing from a folder's newest checkpoint only adds to it.
    newest = list_checkpoints(Path(job.checkpoint_dir))[:1] if job.checkpoint_dir else []
    if newest and not (job.load and start.resumes and [start.resumes.path] == newest):
        yield Problem(f"--checkpoint-dir {job.checkpoint_dir} holds another run's checkpoints. Name a new folder.")
