"""The four promises in docs/runs.md, held against random things that are done to the runs of scripts."""

import contextlib
import dataclasses
import itertools
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

from launcher.store.run.folder import RunFolder
from tests.support.faults import fault
from tests.support.runs import contents, recorded
from tests.support.scripts import LIGHTNING, LOOP, TRAINER, ZERO, done, knobs, losses, once

ACTIONS = 20
STEPS_PER_LAUNCH = 3
REFUSED, STOPPED = 2, 143
# With about how many changes a launch makes to files, and the ways in which such a script rotates its checkpoints.
KINDS = {
    "ddp": (f"{TRAINER} -g 2", 130, [{}, {"arguments": {"save_total_limit": 1}}, {"stream": 16}]),
    "zero": (f"{ZERO} -g 2", 160, [{}, {"arguments": {"save_total_limit": 1}}]),
    "lightning": (
        LIGHTNING,
        150,
        [{}, {"saver": {"every_n_train_steps": 1}}, {"saver": {"every_n_train_steps": 2, "save_last": True}}],
    ),
    "loop": (LOOP, 70, [{"save_every": 1}, {"overwrites": True}, {"rotates": False, "save_every": 1}]),
}


@dataclasses.dataclass(eq=False)
class Run:
    """What the test knows of a run, without asking gptlaunch."""

    path: Path
    # Runs of different seeds have different losses, so going on from another's checkpoint shows.
    seed: int
    outside: Path | None
    steps: int = 0
    # The newest step that it has said is saved.
    saved_step: int = 0
    # A copy shares this with its original.
    identity: object = dataclasses.field(default_factory=object)


class World:
    def __init__(self, train, kind, seed):
        self.train, self.random = train, random.Random(f"{kind} {seed}")
        self.job, self.changes, ways = KINDS[kind]
        if kind in ("lightning", "loop"):
            self.job += f" -g {1 + seed % 2}"
        knobs(finds_checkpoint=True, rows=16, **ways[seed // 2 % len(ways)])
        self.runs, self.owners, self.unbroken = [], {}, {}
        self.names = (Path(f"run-{number}").absolute() for number in itertools.count())

    def act(self):
        actions = [self.start, *[self.resume] * 3, self.prune, self.prune, self.copy, self.move, self.damage]
        (self.random.choice(actions) if self.runs else self.start)()

    def start(self):
        outside = self.random.choice([None, Path("shared-a").absolute(), Path("shared-b").absolute()])
        run = Run(next(self.names), self.random.randrange(2), outside, STEPS_PER_LAUNCH)
        options = [self.job, "--save-every", self.random.choice([1, 2])]
        if outside:
            options += ["--checkpoint-dir", outside]
        if self.launch(run, *options, mishap=self.mishap(run)).code != REFUSED:
            self.runs.append(run)

    def resume(self, keep=0):
        run = self.random.choice(self.runs)
        run.steps += STEPS_PER_LAUNCH
        self.launch(run, "--resume auto --keep", keep, mishap=self.mishap(run))

    def prune(self):
        self.resume(keep=self.random.choice([1, 2]))

    def copy(self):
        original = self.random.choice(self.runs)
        self.runs.append(dataclasses.replace(original, path=next(self.names)))
        print("copy", original.path.name, self.runs[-1].path.name)
        shutil.copytree(original.path, self.runs[-1].path)

    def move(self):
        run, target = self.random.choice(self.runs), next(self.names)
        print("move", run.path.name, target.name)
        run.path = run.path.rename(target)

    def damage(self):
        """Empty the newest checkpoint, if there is one to go back to."""
        run = self.random.choice(self.runs)
        seals = [seal for seal in seals_of(run) if not seal.fault()]
        older = [seal for seal in seals if seal.step < seals[0].step]
        if run.outside or not older or older[0] != seals[1]:
            self.resume()
            return
        print("damage", seals[0].path)
        for name in seals[0].files:
            (seals[0].path / name).write_bytes(b"")
        run.saved_step = older[0].step

    def mishap(self, run):
        kind = self.random.choice([None, "stop", "kill", "kill", "power cut", "power cut", "full disk", "divergence"])
        if kind == "divergence":
            return once(nan_from=run.steps - self.random.randrange(STEPS_PER_LAUNCH))
        return fault(f"strike_script({kind!r}, at={self.random.randint(1, self.changes)})") if kind else ""

    def launch(self, run, *options, mishap=""):
        options = (*options, "-s", run.steps, "--out", run.path)
        # pytest shows these lines when a promise is broken.
        print("launch", *options, mishap.splitlines()[-1:])
        folders = [other.path for other in self.runs if other is not run]
        folders += [folder for folder, owner in self.owners.items() if owner.identity is not run.identity]
        others = {folder: contents(folder) for folder in folders}
        place = {"folder": run.outside} if run.outside else {}
        with without_supervisors_care() if "power cut" in mishap else contextlib.nullcontext():
            result = self.train.command(*options, before=once(seed=run.seed, steps=run.steps, **place) + mishap)
        print("   ", result.code, result.err.splitlines()[-3:])
        after = {folder: contents(folder) for folder in others}
        assert all(after[folder] == held for folder, held in others.items() if held), (
            "a run has touched another's files"
        )
        if result.code == REFUSED:
            assert self.owners.get(run.outside, run) is not run, result.err
            return result
        if run.outside:
            self.owners[run.outside] = run
        self.check_ending(run, result, mishap)
        return result

    def check_ending(self, run, result, mishap):
        reports = run.path / ".control/reports.jsonl"
        made = re.findall(r'"step": (\d+), "loss"', reports.read_text()) if reports.exists() else []
        assert not made or int(made[0]) > run.saved_step, "a step that was saved is lost"
        announced = re.findall(r'"saved", "step": (\d+)', "".join(map(Path.read_text, reports.parent.glob("events.*"))))
        run.saved_step = max([run.saved_step, *map(int, announced)])
        if "NAN_FROM" in mishap:
            assert result.code == 1 and re.search("has been nan|no longer finite", result.err), result.err
        elif result.code == 0:
            assert max(losses(run.path)) == run.steps or "full disk" in mishap
        elif "stop" in mishap:
            assert result.code == STOPPED, result.err
            # After its last step, a script is on its own.
            assert not made or int(made[-1]) in (run.saved_step, run.steps), "a stop did not save"
        else:
            assert mishap and ("No space left" if "full disk" in mishap else "SIGKILL") in result.err, result.err

    def check(self):
        for run in self.runs:
            steps = [record["step"] for record in recorded(run.path)]
            assert steps == list(range(1, len(steps) + 1)), "the metrics do not hold each step once"
            found, expected = losses(run.path), self.unbroken_losses(run.seed)
            assert all(found[step] == expected[step] for step in found if step <= run.saved_step)
            if self.owners.get(run.outside, run) is run:
                assert all(is_finite(seal) for seal in seals_of(run)[:1] if not seal.fault())

    def unbroken_losses(self, seed):
        if seed not in self.unbroken:
            steps = (ACTIONS + 2) * STEPS_PER_LAUNCH
            done(self.train.command(self.job, "--out", f"unbroken-{seed}", before=once(seed=seed, steps=steps)))
            self.unbroken[seed] = losses(f"unbroken-{seed}")
        return self.unbroken[seed]

    def finish_all(self):
        """Whatever has happened to a run, it goes on to its end as if nothing had."""
        for run in self.runs:
            run.steps += 1
            if self.launch(run, "--resume auto").code != REFUSED:
                assert list(losses(run.path).items()) == list(self.unbroken_losses(run.seed).items())[: run.steps]


def seals_of(run):
    return list(RunFolder(run.path).script_checkpoints().resumable())


def is_finite(seal):
    files = [seal.path / name for name in seal.files if name.endswith((".pt", ".ckpt")) or not name]
    saved = [torch.load(file, weights_only=False) for file in files if "global_step" not in str(file)]
    saved += [load_file(seal.path / name) for name in seal.files if name.endswith(".safetensors")]
    states = [one.get("state_dict", one) for one in saved]
    return all(value.isfinite().all() for value in tree_leaves(states) if isinstance(value, torch.Tensor))


@contextlib.contextmanager
def without_supervisors_care():
    """The supervisor goes down with the ranks, so the next launch finds all as they left it."""
    nothing = {name: mock.Mock(return_value=None) for name in ("catch_up", "settle_script", "restore_backup")}
    with mock.patch.multiple("launcher.supervisor.supervise", **nothing):
        yield


# Together they make 1,040 actions.
@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "seed", "actions"),
    [
        ("loop", 14, 5),
        *(pytest.param(kind, seed, ACTIONS, marks=pytest.mark.full) for seed in range(13) for kind in KINDS),
    ],
)
def test_the_promises_hold_whatever_is_done_to_the_runs_of_a_script(train, kind, seed, actions):
    world = World(train, kind, seed)
    for _ in range(actions):
        world.act()
        world.check()
    world.finish_all()
