"""Answers the one request of a session: to launch something, to look at a run, or to hand over a run's files."""

import contextlib
import fcntl
import os
from collections.abc import Callable

from launcher import under_way
from launcher.problems import Failure, Refusal
from launcher.remote.far_end.commands import run_while_linked
from launcher.remote.far_end.journal import Journal
from launcher.remote.far_end.project_folder import ProjectFolder
from launcher.store.code import sent
from launcher.store.code.named_inputs import files_at
from launcher.store.locks import lock_if_possible
from launcher.wire import PATIENCE_S, LinkLost, Message, Wire


def serve(run_command: Callable[[list[str]], int]) -> None:
    wire = Wire(0, 1, PATIENCE_S)
    with contextlib.suppress(LinkLost):
        wire.send("ready", home=os.path.expanduser("~"))
        request = wire.receive()
        try:
            if request["kind"] == "launch":
                _launch(request, wire, run_command)
            elif request["kind"] == "look":
                sent.receive(sent.SentProject(request["host"], "", [], None, None, b""))
                run_while_linked(lambda: run_command(request["words"]), wire)
            else:
                from launcher.remote.far_end.handing_over import hand_over

                hand_over(request, wire)
        except Refusal as refusal:
            wire.send("refusal", text=str(refusal))
        except Failure as failure:
            wire.send("failure", text=str(failure))
        except OSError as error:
            wire.send("failure", text=f"{error.filename or 'A file cannot be written'}: {error.strerror}.")
        # The sender may still be writing, and would take a closed pipe for a lost link.
        while True:
            wire.receive()


def _launch(request: Message, wire: Wire, run_command: Callable[[list[str]], int]) -> None:
    journal = Journal(request["ticket"])
    if journal.holds_earlier_try():
        wire.send("earlier try")
        journal.follow(wire)
        return
    folder = ProjectFolder(request["folder"], wire)
    names = folder.update(request)
    order = wire.receive()
    workdir = os.path.join(folder.path, order["workdir"])
    os.makedirs(workdir, exist_ok=True)
    _look_for(order["checks"], workdir, {f"{folder.path}/{name}" for name in names}, wire)

    def let_go(*_: object) -> None:
        lock_if_possible(folder.lock, fcntl.LOCK_UN)

    def work() -> int:
        os.chdir(workdir)
        os.environ.update(order["variables"], PWD=os.getcwd())
        sent.receive(
            sent.SentProject(order["host"], folder.path, names, order["commit"], order["is_dirty"], order["body"])
        )
        under_way.listen(let_go)
        if not order["holds_folder"]:
            let_go()
        return run_command(order["words"])

    journal.start(work, folder.lock)
    journal.follow(wire)


def _look_for(checks: list[Message], workdir: str, sent_files: set[str], wire: Wire) -> None:
    def placed(text: str) -> str:
        return os.path.normpath(os.path.join(workdir, os.path.expanduser(text)))

    refused = []
    for check in checks:
        text = next((text for part, text in check["parts"].items() if not os.path.exists(placed(part))), None)
        if text is None:
            continue
        # Where this host keeps data of its own, the sender's may be only a sample.
        if check["is_needed"] and all(file in sent_files for file in files_at(placed(check["path"]))):
            refused.append(text)
        else:
            wire.send("warning", text=text)
    if refused:
        raise Refusal(*refused)
