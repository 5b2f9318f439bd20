"""The four promises in docs/runs.md, held against random things that are done to runs."""

import dataclasses
import functools
import itertools
import random
import shutil
from pathlib import Path

import pytest

from launcher.store.checkpoints.reader import Checkpoint
from tests.support.faults import fault
from tests.support.runs import QUICK, contents, is_finite, recorded, steps_in
from tests.support.training import losses

JOB = f"{QUICK} --data synthetic --schedule constant --warmup-steps 0 --eval-every 2 --eval-steps 1 --log-every 3"
ACTIONS = 20
STEPS_PER_LAUNCH = 3
REFUSED, STOPPED = 2, 143
EXPLANATIONS = {"kill": "SIGKILL", "full disk": "No space left", "poison": "Lower --lr"}


@functools.cache
def undisturbed_losses(train, seed):
    return losses(train(JOB, "--no-save -s", (ACTIONS + 2) * STEPS_PER_LAUNCH, "--seed", seed))


@dataclasses.dataclass(eq=False)
class Run:
    """What the test knows of a run, without asking gptlaunch."""

    path: Path
    # Runs of different seeds have different losses, so going on from another's checkpoint shows.
    seed: int
    steps: int
    outside: Path | None = None
    # The first step that its metrics must hold, and the checkpoint that a branch begins with.
    first_step: int = 1
    origin: Path | None = None
    saved_step: int = 0
    # A copy shares this with its original.
    identity: object = dataclasses.field(default_factory=object)
    has_moved: bool = False

    @property
    def checkpoints(self):
        return self.outside or self.path / "checkpoints"


class World:
    def __init__(self, train, seed):
        self.train, self.random = train, random.Random(seed)
        self.runs, self.owners = [], {}
        # The newest step in each folder that a copy took over, which its original may need.
        self.shared_steps = {}
        self.names = (Path(f"run-{number}").absolute() for number in itertools.count())

    def act(self):
        actions = [self.start, self.resume, self.resume, self.prune, self.branch, self.copy, self.move]
        action = self.random.choice(actions) if self.runs else self.start
        action()

    def start(self):
        outside = self.random.choice([None, Path("shared-a").absolute(), Path("shared-b").absolute()])
        run = Run(next(self.names), self.random.randrange(3), STEPS_PER_LAUNCH, outside)
        options = [JOB, "--seed", run.seed, "--save-every", self.random.choice([1, 2])]
        if outside:
            options += ["--checkpoint-dir", outside]
        if self.launch(run, *options, mishap=self.mishap(run)).code != REFUSED:
            self.runs.append(run)

    def resume(self, keep=0):
        run = self.random.choice(self.runs)
        run.steps += STEPS_PER_LAUNCH
        self.launch(run, "--resume auto", keep=keep, mishap=self.mishap(run))

    def prune(self):
        self.resume(keep=self.random.choice([1, 2]))

    def branch(self):
        parents = [run for run in self.runs if self.owns_folder(run) and run.saved_step]
        if not parents:
            self.resume()
            return
        parent = self.random.choice(parents)
        step = self.random.choice(steps_in(parent.checkpoints))
        source = self.random.choice([parent.path, parent.checkpoints / f"step-{step}"])
        run = Run(next(self.names), parent.seed, parent.steps + STEPS_PER_LAUNCH, origin=source)
        # A checkpoint outside its run's folder brings no lines of the steps before it.
        is_bare = parent.outside and source != parent.path
        run.first_step = step + 1 if is_bare else parent.first_step
        result = self.launch(run, "--resume", source, mishap=self.mishap(run))
        assert result.code != REFUSED, result.err
        self.runs.append(run)

    def copy(self):
        original = self.random.choice(self.runs)
        copy = dataclasses.replace(original, path=next(self.names))
        print("copy", original.path.name, copy.path.name)
        shutil.copytree(original.path, copy.path)
        self.runs.append(copy)

    def move(self):
        run, target = self.random.choice(self.runs), next(self.names)
        print("move", run.path.name, target.name)
        run.path, run.has_moved = run.path.rename(target), True

    def mishap(self, run):
        kind = self.random.choice([None, None, "stop", "kill", "full disk", "divergence"])
        if kind == "divergence":
            return f"poison_gradients({run.steps - self.random.randrange(STEPS_PER_LAUNCH)})"
        return kind and f"strike({kind!r}, at={self.random.randint(1, 45)})"

    def owns_folder(self, run):
        return run.outside is None or self.owners.get(run.outside) is run

    def may_save(self, run):
        if self.owns_folder(run) or not steps_in(run.outside):
            return True
        # A copy that knows all the steps of a run that has left its place may be that run, on another file system.
        owner = self.owners[run.outside]
        return owner.identity is run.identity and owner.has_moved and run.saved_step == owner.saved_step

    def folders_of_all_but(self, actor):
        folders = [run.path for run in self.runs if run is not actor]
        return folders + [folder for folder in self.owners if folder != actor.outside or not self.may_save(actor)]

    def launch(self, run, *options, keep=0, mishap=None):
        options = (*options, "--keep", keep, "-s", run.steps, "--out", run.path)
        # pytest shows these lines when a promise is broken.
        print("launch", *options, mishap)
        may_save, saved = self.may_save(run), steps_in(run.checkpoints)
        others = {folder: contents(folder) for folder in self.folders_of_all_but(run)}
        result = self.train.command(*options, before=fault(mishap or ""))
        print("   ", result.code, result.err.splitlines()[-1:])
        assert {folder: contents(folder) for folder in others} == others, "a run has touched another's files"
        if result.code == REFUSED:
            has_lost_its_origin = run.origin and not run.saved_step and not self.is_still_there(run.origin)
            assert has_lost_its_origin or (saved and not self.owns_folder(run)), result.err
            return result
        assert may_save, "a run was let into another's checkpoint folder"
        if saved and not self.owns_folder(run):
            self.shared_steps[run.outside] = saved[-1]
        if run.outside:
            self.owners[run.outside], run.has_moved = run, False
        self.check_ending(run, result, mishap or "")
        self.check_pruning(run, saved, keep)
        return result

    def is_still_there(self, origin):
        return origin.exists() and not any(run.path == origin and not self.owns_folder(run) for run in self.runs)

    def check_ending(self, run, result, mishap):
        last_saved = max(steps_in(run.checkpoints), default=0)
        last_recorded = max((record["step"] for record in recorded(run.path)), default=0)
        if run.origin and not last_saved and last_recorded <= max(other.saved_step for other in self.runs):
            # A branch that has made no step of its own has nothing to save.
            last_saved = last_recorded
        if result.code == 0:
            assert last_saved == run.steps
            assert last_recorded == run.steps or "could not be written past" in result.err
        elif "stop" in mishap:
            assert result.code == STOPPED, result.err
            assert last_saved == last_recorded or "ended at once" in result.err, "a stop did not save"
        else:
            (said,) = [text for kind, text in EXPLANATIONS.items() if kind in mishap] or ["no failure"]
            assert said in result.err

    def check_pruning(self, run, saved_before, keep):
        saved = steps_in(run.checkpoints)
        spared = {step for step in saved_before if step <= self.shared_steps.get(run.outside, 0)}
        newest = sorted({*saved_before, *saved})[-keep:]
        assert spared.union(newest) <= set(saved), "a checkpoint was removed that --keep should have left"

    def check(self):
        for run in self.runs:
            if self.owns_folder(run):
                self.check_checkpoints(run)
            self.check_metrics(run)

    def check_checkpoints(self, run):
        steps = steps_in(run.checkpoints)
        assert max(steps, default=0) >= run.saved_step, "a step that was saved is lost"
        run.saved_step = max(steps, default=0)
        if steps:
            unwritten = Checkpoint(run.checkpoints / f"step-{run.saved_step}").unwritten_metrics
            known = [record["step"] for record in (*recorded(run.path), *unwritten)]
            assert set(range(run.first_step, run.saved_step + 1)) <= set(known), "a saved step has no metrics"
        for step in steps:
            checkpoint = Checkpoint(run.checkpoints / f"step-{step}")
            checkpoint.verify()
            assert checkpoint.job.seed == run.seed
            assert is_finite(checkpoint.path), "a state that is not finite was published"

    def check_metrics(self, run):
        records = recorded(run.path)
        steps = [record["step"] for record in records]
        first = min([run.first_step, *steps])
        assert steps == list(range(first, first + len(steps))), "the metrics do not hold each step once"
        expected = undisturbed_losses(self.train, run.seed)
        for record in records:
            if record["step"] <= run.saved_step:
                assert record["loss"] == expected[record["step"] - 1]

    def finish_all(self):
        """Whatever has happened to a run, it goes on to its end as if nothing had."""
        for run in self.runs:
            run.steps += 1
            self.launch(run, "--resume auto")
            self.check()


@pytest.mark.wide
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 30))])
def test_the_promises_hold_whatever_is_done_to_runs(train, seed):
    world = World(train, seed)
    for _ in range(ACTIONS):
        world.act()
        world.check()
    world.finish_all()
