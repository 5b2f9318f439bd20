"""Checks a job's data against the data that its checkpoint was trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from launcher.data.locate import BUILTIN
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.preflight.inputs.start import Start
from launcher.problems import Problem, flag
from launcher.store.run.streams import Stream


def check_continued_data(job: Job, start: Start, streams: Sequence[Stream], settings: Settings) -> Iterator[Problem]:
    if start.resumes is None:
        return
    earlier = start.resumes.saved_job.inputs.data
    # A launch since the checkpoint may have named the data already, and then have waited in a queue.
    last = start.history.read_job() if start.history and start.in_place else start.resumes.saved_job
    yield from _check_contents(start, [*earlier, *last.inputs.data], streams, settings)
    trained = {old.identity: share for old in earlier if (share := _trained_share(old, start.resumes.job))}
    # A file that has grown, or that comes back, still begins with what was trained on.
    trained_by_label = dropped_data(start, [])
    for stream in streams:
        now = _trained_share(stream, job)
        before = trained.get(stream.identity, trained_by_label.get(stream.label, 0))
        if stream.is_only_for_validation or not before or not now or now == before:
            continue
        if now < before:
            harm = "tokens that it was trained on would become validation data"
            way = "To validate on other data, give --val-data"
        elif job.split != last.job.split and not _is_named_on_purpose("data", settings):
            harm = "the order of its samples would begin anew"
            way = "If that is meant, resume the run by its path, and name the data again with --data"
        else:
            continue
        split = f"Use --split {before:.12g},{1 - before:.12g}"
        if stream.identity in trained:
            split = f"Use --split {start.resumes.job.split}" if before < 1 else "Leave --split out"
        yield Problem(f"With --split {job.split} of {stream.label}, {harm}. {split}. {way}.")
        return


def dropped_data(start: Start, streams: Sequence[Stream]) -> dict[str, float]:
    """Return the earlier sources that are not among `streams`, as the trained share of each by its label."""
    if start.resumes is None:
        return {}
    inputs = start.resumes.saved_job.inputs
    shares = {old.label: share for old in inputs.data if (share := _trained_share(old, start.resumes.job))}
    labels = {stream.label for stream in streams if not stream.is_only_for_validation}
    return {label: share for label, share in {**inputs.dropped_data, **shares}.items() if label not in labels}


def _is_named_on_purpose(option: str, settings: Settings) -> bool:
    """Return whether the user typed the option for this launch.

    A job file does not count, nor does a command with `--resume auto`: both are reused without a thought.
    """
    return settings.origin(option) == "flags" and settings["resume"] != "auto"


def _check_contents(
    start: Start, known: Sequence[Stream], streams: Sequence[Stream], settings: Settings
) -> Iterator[Problem]:
    by_label = defaultdict(list)
    for other in known:
        by_label[other.label].append(other)
    for stream in streams:
        option = "val_data" if stream.is_only_for_validation else "data"
        namesakes = by_label[stream.label]
        # The built-in text comes with Python, so it may change when Python does.
        if stream.label == BUILTIN or _is_named_on_purpose(option, settings) or not namesakes:
            continue
        if not any(map(stream.has_content_of, namesakes)):
            yield Problem(
                f"{stream.label} has changed since {start.label} was saved. Put it back. To go on with the new data, "
                f"give --resume the run's path, and name all the sources again with {flag(option)}."
            )
            return


def _trained_share(stream: Stream, job: Job) -> float:
    """Return a stream's training share, or 0 for synthetic tokens and --val-data, which are not split."""
    if not stream.spans or stream.is_only_for_validation:
        return 0
    if stream.spans[0].file != stream.spans[1].file:
        return 1
    shares = [float(share) for share in job.split.split(",")]
    return round(shares[0] / sum(shares), 12)
