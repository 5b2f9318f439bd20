"""What a job reads and where it writes: its data and tokenizer, its first weights, and its folders."""

import os
from collections.abc import Iterator

from launcher.data.dataset import GPT2_VOCAB, Dataset, check_lengths, locate_all
from launcher.data.streams import Stream
from launcher.data.tokenizer import Tokenizer, load_tokenizer
from launcher.job.problems import Problem, Refusal
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.launch.gather import Findings
from launcher.launch.start import Start, check_start
from launcher.store.checkpoint_folder import CheckpointFolder, loaded_by
from launcher.store.checkpoint_search import checkpoints_under
from launcher.store.hub import GPT2, NotDownloaded
from launcher.store.run_folder import RunFolder, new_run_path


def paths_read(job: Job, dataset: Dataset | None, start: Start) -> list[str]:
    files = [
        file.path
        for source in (dataset.sources if dataset else ())
        for file in (source.tokens, source.held_out)
        if file
    ]
    weights = [start.inputs.get("init_checkpoint"), *start.inputs.get("init_files", ())]
    if start.resumes:
        # The folder, since a live run may remove this very checkpoint.
        weights = [start.resumes.path.parent]
    return [str(path) for path in (*files, *weights, job.script, job.workdir) if str(path).startswith("/")]


def check_inputs(
    job: Job, start: Start, dataset: Dataset | None, streams: list[Stream], *, begins_now: bool
) -> Iterator[Problem]:
    yield from check_start(job, start)
    # Node 0 may have filled the folder already.
    if not job.node_rank:
        yield from _check_folders(job, start, begins_now)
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
            locate_all(settings["data"])
            if name in ("gpt2", GPT2):
                settings.defaults["vocab"] = GPT2_VOCAB
            elif "vocab" not in settings:
                raise Refusal(
                    f"The vocabulary is not known: the tokenizer {name} is not downloaded, and only a launch fetches "
                    f"it. Give --vocab, or run `hf download {name} tokenizer.json tokenizer_config.json` first."
                ) from None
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


def checkpoint_folder(job: Job, start: Start, *, begins_now: bool) -> CheckpointFolder | None:
    """Where the built-in trainer will save, if that is to be checked and claimed now."""
    if job.script or not job.save:
        return None
    run = RunFolder(job.out)
    # Of the ways to start from a checkpoint, only --load says to go on in another run's folder.
    loads = loaded_by({"inputs": start.inputs, "load": job.load}) if job.load or start.in_place else None
    folder = CheckpointFolder(run.checkpoints(job), run, start.inputs["run_id"], loads)
    # Such jobs are queued one behind another, and each takes over when its turn comes.
    return None if folder.takes_over() and not begins_now else folder


def _check_folders(job: Job, start: Start, begins_now: bool) -> Iterator[Problem]:
    folder = RunFolder(job.out)
    if start.in_place:
        before = folder.checkpoints(Job.from_json(folder.read_job()))
        if folder.checkpoints(job) != before and (job.script or checkpoints_under(folder.path)):
            yield Problem(f"The run keeps its checkpoints in {before}. To move, give a new --out.")
            return
    elif folder.path.exists() and not folder.path.is_dir():
        yield Problem(f"--out {job.out} is a file. Name a new folder.")
        return
    elif folder.holds_run():
        yield Problem(f"{job.out} already holds a run. Continue it with --resume auto, or give another --out.")
        return
    elif not folder.is_unused():
        yield Problem(f"--out {job.out} is not empty, and nothing is ever overwritten. Name a new folder.")
    checkpoints = checkpoint_folder(job, start, begins_now=begins_now)
    if checkpoints and (obstacle := checkpoints.obstacle()):
        yield Problem(obstacle)
