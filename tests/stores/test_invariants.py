"""The four promises in docs/runs.md, held for a store whose requests fail at random, and for disks that are lost."""

import itertools
import random
import re
import shutil
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import scripts
from tests.support.faults import fault
from tests.support.runs import QUICK, recorded

ACTIONS, STEPS_PER_LAUNCH = 12, 3
REFUSED, STOPPED = 2, 143
JOBS = {
    "trainer": f"{QUICK} --data synthetic --schedule constant --warmup-steps 0 --eval-every 2 --eval-steps 1",
    "script": f"{scripts.TRAINER} --schedule constant --warmup-steps 0",
}


class World:
    def __init__(self, train, s3, kind, seed):
        self.train, self.s3, self.kind, self.random = train, s3, kind, random.Random(seed)
        self.url, self.bystander = s3.new_url(), s3.new_url()
        self.folders, self.names = [], (Path(f"run-{number}").absolute() for number in itertools.count())
        self.steps = self.stored_step = 0
        whole = ("-s", (ACTIONS + 2) * STEPS_PER_LAUNCH, "--out whole")
        scripts.done(train.command(JOBS[kind], *whole))
        self.expected = scripts.losses("whole")
        # Its prefix begins as ours does.
        self.bystander = f"{self.url}0"
        scripts.done(train.command(JOBS[kind], "-s 1 --out bystander --store", self.bystander))
        self.bystanders_objects = s3.sizes(self.bystander)

    def weather(self):
        """Return what befalls the requests of one launch, and whether they may keep it from completing."""
        kind = self.random.choice(["fine", "slow", "flaky", "flaky", "cut uploads", "refused uploads", "goes away"])
        dice, count, lock = random.Random(self.random.random()), itertools.count(), threading.Lock()
        away_after = self.random.randint(10, 90)

        def mishap(request):
            with lock:
                roll, number = dice.random(), next(count)
            if kind == "slow":
                time.sleep(0.15 * roll)
            elif kind == "flaky" and roll < 0.15:
                return [503, "cut", "lose answer"][int(roll * 20)]
            elif kind.endswith("uploads") and request.writes("/checkpoints/") and roll < 0.7:
                return "cut" if kind == "cut uploads" else 403
            elif kind == "goes away" and number > away_after:
                return "cut"
            return None

        print("   ", kind)
        return mishap, kind.endswith(("uploads", "away"))

    def act(self):
        choice = self.random.choice(["same disk", "same disk", "new disk", "lost disk", "older disk"])
        if choice == "lost disk" and self.folders:
            shutil.rmtree(self.folders.pop())
        if choice == "older disk" and self.folders:
            self.folders.append(self.folders.pop(self.random.randrange(len(self.folders))))
        elif choice != "same disk" or not self.folders:
            self.folders.append(next(self.names))
        ending = self.random.choice([None, None, "stop", "kill"])
        strike = "strike" if self.kind == "trainer" else "strike_script"
        self.steps += STEPS_PER_LAUNCH
        print(choice, self.folders[-1].name, self.steps, ending)
        self.launch(ending and f"{strike}({ending!r}, at={self.random.randint(1, 45)})", *self.weather())

    def launch(self, ending, mishap, is_stormy):
        s3, keep, before = self.s3, self.random.choice([0, 1, 2]), self.s3.steps(self.url)
        options = f"--resume auto --grace 3s --save-every {self.random.choice([1, 2])} --keep {keep} -s {self.steps}"
        s3.mishap = mishap
        places = ("--out", self.folders[-1], "--store", self.url)
        result = self.train.command(JOBS[self.kind], options, *places, before=fault(ending or ""))
        s3.reset()
        print("   ", options, result.code, result.err.splitlines()[-2:])
        if not self.folders[-1].exists():
            self.folders.pop()
        after = s3.steps(self.url)
        assert set(sorted({*before, *after})[-keep:]) <= set(after), "--keep has removed too much"
        if result.code == 0:
            assert (s3.state(self.url), after[-1]) == ("completed", self.steps)
        # A rank that the signal itself ends has not begun to train, and its metrics are an earlier launch's.
        elif result.code == STOPPED and not is_stormy and not re.search("ended at once|ended by SIGTERM", result.err):
            assert s3.state(self.url) == "interrupted"
            assert max(after, default=0) == max(scripts.losses(self.folders[-1]), default=0), "a stop did not upload"
        elif not ending:
            assert is_stormy, result.err
            assert self.url in result.err
        if result.code and max(after, default=0) < self.steps and self.folders and result.code != REFUSED:
            assert (
                '"completed"' not in (self.folders[-1] / "status.json").read_text() or "earlier settings" in result.err
            )

    def check(self):
        s3, url = self.s3, self.url
        assert s3.sizes(self.bystander) == self.bystanders_objects, "a run has touched another's objects"
        steps = s3.steps(url)
        assert max(steps, default=0) >= self.stored_step, "a step that was stored is lost"
        assert len(steps) == len(set(steps))
        self.stored_step = max(steps, default=0)
        for save in s3.saves(url):
            for name, file in save.files.items():
                assert zlib.crc32(s3.read(f"{url}/{save.key(name)}")) == file.checksum, (
                    "a save counts, and is not whole"
                )
        if steps:
            Path("stored").mkdir(exist_ok=True)
            Path("stored/metrics.jsonl").write_bytes(s3.read(f"{url}/metrics.jsonl"))
            known = [record["step"] for record in recorded("stored")]
            assert known == list(range(1, len(known) + 1)), "the metrics do not hold each step once"
            # The checkpoint's manifest may hold its own step's record.
            assert len(known) >= self.stored_step - (self.kind == "trainer")
            assert scripts.losses("stored").items() <= self.expected.items()

    def finish(self):
        """Whatever has happened, the run goes on from the store alone, and leaves nothing there that is unfinished."""
        self.steps += 1
        self.folders.append(next(self.names))
        self.launch(None, lambda request: None, is_stormy=False)
        self.check()
        assert list(scripts.losses("stored")) == list(range(1, self.steps + 1))
        counted = {save.key(name) for save in self.s3.saves(self.url) for name in save.files}
        assert {key for key in self.s3.sizes(self.url) if key.startswith(("checkpoints/", "results/"))} == counted


@pytest.mark.wide
@pytest.mark.full
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", JOBS)
def test_the_promises_hold_whatever_befalls_the_store_and_the_disks(train, s3, kind, seed):
    scripts.knobs()
    world = World(train, s3, kind, seed)
    for _ in range(ACTIONS):
        world.act()
        world.check()
    world.finish()


@pytest.mark.wide
@pytest.mark.full
def test_the_promises_hold_with_listings_of_over_a_thousand_keys(train, s3):
    url = s3.new_url()
    scripts.done(train.command(JOBS["trainer"], "-s 1005 --eval-steps 0 --save-every 1 --out first --store", url))
    assert s3.steps(url) == list(range(1, 1006))
    released = s3.read(f"{url}/writers/1.json")
    leftovers = [f"{url}/checkpoints/step-1006.0123456789/rank-{number}" for number in range(1100)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda key: s3.write(key, b"cut"), leftovers))
        list(
            threads.map(
                lambda number: s3.write(f"{url}/writers/{number}.json", renumbered(released, number)), range(2, 1100)
            )
        )
    result = scripts.done(train.command("-s 1007 --keep 2 --keep-every 500 --out second --resume", url))
    assert "continuing after step 1,005" in result.out.replace("1005", "1,005")
    assert s3.steps(url) == [500, 1000, 1006, 1007]
    assert len(s3.sizes(f"{url}/checkpoints")) == sum(len(save.files) for save in s3.saves(url))
    assert "1100.json" in s3.sizes(f"{url}/writers")


def renumbered(writer, number):
    return writer.replace(b'"number": 1,', f'"number": {number},'.encode())
