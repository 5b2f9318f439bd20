"""Does rank 0's part in a trainer's save: makes way for the checkpoint, seals it, and removes older ones."""

import contextlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...store.scripts.seals import Seal
from .link import Link

_VITAL = re.compile("optim|scheduler|trainer_state")


class SaveRequest(NamedTuple):
    """Describes one save, as a library's callback sees it."""

    step: int
    path: Path
    write: Callable[[], None]
    facts: Mapping[str, Any]
    is_resumable: bool = True
    # Nobody asked for a routine save, so its failure must not end the training.
    is_routine: bool = False
    # The library's own limit, and the checkpoints that it will come back to.
    keep: int = 0
    is_needed: Callable[[Seal], bool] = lambda _: False


class Draft(NamedTuple):
    seal: Seal
    file: Path
    saving: SaveRequest


class Sealer:
    def __init__(self, link: Link, library: str) -> None:
        self._link, self._library = link, library
        self._untidied: tuple[Seal, SaveRequest] | None = None

    def begin(self, saving: SaveRequest, training: int, step: int, ranks: int, *, has_bad_loss: bool) -> Draft:
        """Make way for a checkpoint. `step` is the run's step, which counts on through a script's trainings."""
        checkpoints = self._link.checkpoints
        checkpoints.claim(saving.path.parent)
        if has_bad_loss:
            self._link.warn(f"The checkpoint of step {step} does not count, as its loss is not finite.")
        seal = checkpoints.next_seal(
            training,
            step,
            saving.path,
            facts={"ranks": ranks, **saving.facts},
            is_resumable=saving.is_resumable and not has_bad_loss,
            is_routine=saving.is_routine,
        )
        return Draft(seal, checkpoints.make_way(seal), saving)

    def conclude(self, draft: Draft, *, has_failed: bool) -> None:
        link, path = self._link, draft.seal.path
        if has_failed or not path.exists():
            link.checkpoints.abandon(draft.file)
            if not has_failed:
                link.warn(f"{self._library} has not saved into {path.parent}, so its checkpoints do not count.")
            return
        # A store applies the library's limit too, and a resume from there fetches what the library comes back to.
        needs = [one.name for one in link.checkpoints.seals() if draft.saving.is_needed(one)]
        facts = {**draft.seal.facts, "keep": 0 if draft.saving.is_routine else draft.saving.keep, "needs": needs}
        facts["is_rotated_by_us"] = self._library == "the Trainer"
        seal = link.checkpoints.publish(draft.seal._replace(facts=facts), draft.file)
        if seal.is_resumable:
            link.checkpoints.spare(seal).make()
            link.report({"step": seal.step, "checkpoint": str(seal.path), "$followed": True})
        self._untidied = (seal, draft.saving)

    def tidy_up(self) -> None:
        """Remove older checkpoints. Call this once the script's own callbacks have had their turn at the new one."""
        untidied, self._untidied = self._untidied, None
        if untidied:
            seal, saving = untidied
            with self._link.own_work(), contextlib.suppress(OSError):
                seal = self._link.checkpoints.amend(seal, lambda name: bool(_VITAL.search(name)))
            self._link.tidy_after(seal, 0 if saving.is_routine else saving.keep, saving.is_needed)

    def finish_tidying(self) -> None:
        self.tidy_up()
        self._link.finish_tidying()
