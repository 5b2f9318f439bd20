"""The four promises at the top of docs/runs.md, held against random things that are done to runs."""

import dataclasses
import functools
import itertools
import random
import shutil
from pathlib import Path

import pytest

from launcher.store.checkpoint import Checkpoint
from tests.support.faults import fault
from tests.support.runs import QUICK, contents, is_finite, recorded, steps_in
from tests.support.training import losses

JOB = f"{QUICK} --data synthetic --schedule constant --warmup-steps 0 --eval-every 2 --eval-steps 1 --log-every 3"
ACTIONS = 20
STEPS_PER_LAUNCH = 3
REFUSED = 2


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
    is_branch: bool = False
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

    def resume(self, *options):
        run = self.random.choice(self.runs)
        run.steps += STEPS_PER_LAUNCH
        self.launch(run, "--resume auto", *options, mishap=self.mishap(run))

    def prune(self):
        self.resume("--keep", self.random.choice([1, 2]))

    def branch(self):
        parents = [run for run in self.runs if self.owns_folder(run) and run.saved_step]
        if not parents:
            self.resume()
            return
        parent = self.random.choice(parents)
        step = self.random.choice(steps_in(parent.checkpoints))
        source = self.random.choice([parent.path, parent.checkpoints / f"step-{step}"])
        run = Run(next(self.names), parent.seed, parent.steps + STEPS_PER_LAUNCH, is_branch=True)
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
        # Nothing tells a run that has moved from a copy of it that knows all the same steps.
        owner = self.owners[run.outside]
        return owner.identity is run.identity and owner.has_moved and run.saved_step == owner.saved_step

    def files_of_all_but(self, actor):
        folders = [run.path for run in self.runs if run is not actor]
        folders += [folder for folder in self.owners if folder != actor.outside or not self.may_save(actor)]
        return [contents(folder) for folder in folders]

    def launch(self, run, *options, mishap=None):
        # pytest shows these lines when a promise is broken.
        print("launch", run.path.name, *options, "-s", run.steps, mishap)
        may_save, others = self.may_save(run), self.files_of_all_but(run)
        result = self.train.command(*options, "-s", run.steps, "--out", run.path, before=fault(mishap or ""))
        print("   ", result.code, result.err.splitlines()[-1:])
        assert self.files_of_all_but(run) == others, "a run has touched another's files"
        if result.code == REFUSED:
            has_lost_its_origin = run.is_branch and not run.saved_step
            assert has_lost_its_origin or not self.owns_folder(run), result.err
            return result
        assert may_save, "a run was let into another's checkpoint folder"
        assert mishap or result.code == 0, result.err
        if run.outside:
            self.owners[run.outside], run.has_moved = run, False
        if result.code == 0:
            assert steps_in(run.checkpoints)[-1] == recorded(run.path)[-1]["step"] == run.steps
        return result

    def check(self):
        for run in self.runs:
            if self.owns_folder(run):
                self.check_checkpoints(run)
            self.check_metrics(run)

    def check_checkpoints(self, run):
        steps = steps_in(run.checkpoints)
        assert max(steps, default=0) >= run.saved_step, "a step that was saved is lost"
        run.saved_step = max(steps, default=0)
        for step in steps:
            checkpoint = Checkpoint(run.checkpoints / f"step-{step}")
            checkpoint.verify()
            assert checkpoint.job.seed == run.seed
            assert is_finite(checkpoint.path), "a state that is not finite was published"

    def check_metrics(self, run):
        records = recorded(run.path)
        steps = [record["step"] for record in records]
        # A branch off a bare checkpoint has no lines of the steps before it.
        first = steps[0] if steps and run.is_branch else 1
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


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(3, 30))])
def test_the_promises_hold_whatever_is_done_to_runs(train, seed):
    world = World(train, seed)
    for _ in range(ACTIONS):
        world.act()
        world.check()
    world.finish_all()
