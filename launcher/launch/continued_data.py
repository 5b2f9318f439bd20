"""Holds a job's data against what its checkpoint was trained on."""

from collections.abc import Iterator, Sequence

from launcher.data.locate import BUILTIN
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.launch.start import Start
from launcher.problems import Problem, flag
from launcher.store.streams import Stream


def check_continued_data(job: Job, start: Start, streams: Sequence[Stream], settings: Settings) -> Iterator[Problem]:
    if start.resumes is None:
        return
    earlier = start.resumes.saved_job.inputs.data
    yield from _check_contents(start, earlier, streams, settings)
    trained = {old.identity: share for old in earlier if (share := _trained_share(old, start.resumes.job))}
    for stream in streams:
        before, now = trained.get(stream.identity, 0), _trained_share(stream, job)
        if stream.is_only_for_validation or not before or now == before:
            continue
        if now < before:
            harm = "tokens that it was trained on would become validation data"
            way = "To validate on other data, give --val-data"
        elif not settings.is_newly_set("data"):
            harm = "the order of its samples would begin anew"
            way = "If that is meant, name the data again with --data"
        else:
            continue
        split = "Leave --split out"
        if before < 1:
            split = f"Use --split {start.resumes.job.split}"
        yield Problem(f"With --split {job.split} of {stream.label}, {harm}. {split}. {way}.")
        return


def _check_contents(
    start: Start, earlier: Sequence[Stream], streams: Sequence[Stream], settings: Settings
) -> Iterator[Problem]:
    # A launch since the checkpoint may have named the new data already.
    named = start.history.read_job().inputs.data if start.history and start.in_place else ()
    for stream in streams:
        option = "val_data" if stream.is_only_for_validation else "data"
        namesakes = [other for other in (*earlier, *named) if other.label == stream.label]
        # The built-in text comes with Python.
        if stream.label == BUILTIN or settings.is_newly_set(option) or not namesakes:
            continue
        if not any(map(stream.has_content_of, namesakes)):
            yield Problem(
                f"{stream.label} has changed since {start.label} was saved. Put it back, or go on with the new data "
                f"by naming all the sources again with {flag(option)}."
            )
            return


def _trained_share(stream: Stream, job: Job) -> float:
    """Return 0 for synthetic tokens and for --val-data, which are not split."""
    if not stream.spans or stream.is_only_for_validation:
        return 0
    if stream.spans[0].file != stream.spans[1].file:
        return 1
    shares = [float(share) for share in job.split.split(",")]
    return round(shares[0] / sum(shares), 12)
