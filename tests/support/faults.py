"""Things that go wrong inside a rank. Tests name one of these in the code that each rank runs first."""

import contextlib
import errno
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from launcher.store.run.folder import RunFolder


def fault(call):
    """As `before=` takes it: `fault("strike('kill', at=3)")`."""
    return f"from tests.support.faults import *\n{call}\n"


def replace(owner, name, value):
    """Fails if there is no such name any more, so that a rename cannot disarm a test."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    return original


def ahead_of(owner, name, action):
    """Has `action` called with the same arguments before each call."""

    def preceded(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    original = replace(owner, name, preceded)


def own_run():
    return RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)


def is_rank(number):
    return os.environ["RANK"] == str(number)


def stop():
    """What `gptlaunch stop` does."""
    own_run().messages.ask_to_stop()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def while_validating(action, at_batch=2):
    from launcher.worker.engines.base import Engine

    batches = []

    def count(*_):
        batches.append(1)
        if len(batches) == at_batch:
            action()

    ahead_of(Engine, "mean_loss", count)


def slow_down(owner, name, seconds):
    ahead_of(owner, name, lambda *args, **kwargs: time.sleep(seconds))


def hold_first_save(until_step, action=None):
    """No file is written before that step begins. A trainer that waited for the files would never get there."""
    from launcher.store.checkpoints.writer import RankWriter
    from launcher.worker.engines.base import Engine

    has_begun = threading.Event()

    def wait(*_):
        assert has_begun.wait(120)
        if action:
            # Long enough for a rank that did not wait to have ended.
            time.sleep(1)

    def begin(_, step):
        if step == until_step:
            has_begun.set()
            if action:
                action()

    ahead_of(RankWriter, "_write", wait)
    ahead_of(Engine, "set_learning_rate", begin)


def finish_each_save():
    """Before the next step begins, for a fault that must find the checkpoint there."""
    from launcher.worker.checkpointing.saver import Saver

    def begin_and_wait(saver, *args, **named):
        begin(saver, *args, **named)
        saver.wait()

    begin = replace(Saver, "begin", begin_and_wait)


def failing_to_open(ending, times, number=errno.EIO):
    """The first so many tries to open a file whose path ends like this."""
    left = [times]

    def hook(event, details):
        if event == "open" and str(details[0]).endswith(ending) and left[0]:
            left[0] -= 1
            print("STUMBLED", flush=True)
            raise OSError(number, os.strerror(number), str(details[0]))

    sys.addaudithook(hook)


def strike(kind, at, kill=kill):
    """Counts the changes that the rank makes to files. At the one numbered `at`, it is stopped or killed, or from
    that one on, the disk is full. So any moment that matters to what is on the disk can be hit, and hit again.
    """
    changes = [0]

    def hook(event, details):
        takes_room = event == "os.mkdir" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if not (takes_room or event in ("os.rename", "os.remove", "os.rmdir", "os.truncate")):
            return
        # boot.py has set room aside for its record, and has its files open before a real disk could fill.
        if isinstance(details[0], int) or any(part in str(details[0]) for part in ("/logs/", "/exit-", os.devnull)):
            return
        changes[0] += 1
        if kind == "full disk" and takes_room and changes[0] >= at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(details[0]))
        if kind != "full disk" and changes[0] == at:
            {"stop": stop, "kill": kill}[kind]()

    sys.addaudithook(hook)


def strike_script(kind, at):
    """Like `strike`, and a kill can also leave a file half written that torch writes in native code.

    A "power cut" takes a rank's parent with it, and may come at one of the parent's own changes.
    """
    import torch

    parent, tearing = os.getpid(), []

    def die():
        if kind == "kill" and os.getpid() == parent:
            return
        for path in tearing:
            os.truncate(path, os.path.getsize(path) // 2)
        if kind == "power cut":
            record = {"rank": os.environ["RANK"], "time": time.time(), "code": -signal.SIGKILL}
            (own_run().control / f"exit-{record['rank']}.json").write_text(json.dumps(record))
            os.kill(parent, signal.SIGKILL)
        kill()

    def save(value, target, *args, **named):
        is_file = isinstance(target, str | os.PathLike)
        if is_file:
            sys.audit("open", f"{target}.native", "w", os.O_WRONLY)
        original(value, target, *args, **named)
        if is_file:
            tearing.append(target)
            sys.audit("os.truncate", target, 0)
            tearing.clear()

    original = replace(torch, "save", save)
    strike("kill" if kind == "power cut" else kind, at, die)


def poison_gradients(at_step):
    """That step's loss stays finite, and its gradients do not."""
    from launcher.worker.engines.base import Engine
    from launcher.worker.engines.fsdp import Fsdp

    step = [0]

    def poison(engine):
        if step[0] == at_step:
            for gradient in engine._gradients().values():
                gradient.fill_(float("inf"))

    ahead_of(Engine, "set_learning_rate", lambda _, number: step.__setitem__(0, number))
    ahead_of(Fsdp, "_update", poison)


def overflow_in_every_backward_pass():
    from launcher.worker.engines.deepspeed import DeepSpeed

    def scaled(engine, loss):
        loss = original(engine, loss)
        loss.register_hook(lambda gradient: gradient * float("inf"))
        return loss

    original = replace(DeepSpeed, "_scaled", scaled)


def fill_disk(folder):
    with contextlib.suppress(OSError), Path(folder, "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
