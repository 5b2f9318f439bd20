"""Copies the metrics to TensorBoard and Weights & Biases. A failure of either is only a warning."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from launcher.job.declaration import Trait
from launcher.job.options import options_with
from launcher.job.secrets import masked
from launcher.job.spec import Job
from launcher.store.files import write_whole
from launcher.store.run.events import Warned
from launcher.store.run.folder import RunFolder
from launcher.store.run.metrics import TIME

_PRIVATE_SETTINGS = options_with(Trait.PRIVATE)
_UPLOAD_S = 45


class _Tracker(Protocol):
    def log(self, records: list[dict[str, Any]]) -> None: ...

    def close(self, has_failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, job: Job, folder: RunFolder, after_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the steps that an earlier attempt made past its checkpoint.
        self._writer = SummaryWriter(str(folder.tensorboard), purge_step=after_step + 1)

    def log(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            for name, value in record.items():
                if name != "step":
                    self._writer.add_scalar(name, value, record["step"])
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, job: Job, folder: RunFolder, after_step: int) -> None:
        import wandb

        entity, _, project = str(job.wandb).rpartition("/")
        settings = folder.settings_to_show()
        arguments: dict[str, Any] = {
            "entity": entity or None,
            "project": project,
            "id": _wandb_id(folder),
            "name": os.environ.get("WANDB_NAME") or folder.path.name,
            "dir": folder.path,
            "config": masked({name: value for name, value in settings.items() if name not in _PRIVATE_SETTINGS}),
        }
        try:
            self._run = wandb.init(resume="allow", **arguments)
        except wandb.Error as error:
            wandb.teardown()
            self._run = wandb.init(mode="offline", **arguments)
            remedy = f"The metrics are kept for `wandb sync {folder.wandb}/offline-*`."
            folder.messages.announce(Warned(f"Weights & Biases is offline: {str(error).rstrip('.')}. {remedy}"))
        # wandb's own step counter cannot go back, as ours does after a restart.
        self._run.define_metric("*", step_metric="step")

    def log(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            self._run.log(record)

    def close(self, has_failed: bool) -> None:
        # `finish` would wait for a lost connection for ever, and every rank with it.
        finishing = threading.Thread(target=self._run.finish, args=(int(has_failed),), daemon=True)
        finishing.start()
        finishing.join(_UPLOAD_S)
        if finishing.is_alive():
            raise TimeoutError(f"its last upload took over {_UPLOAD_S} s, and is left to `wandb sync`")


def _wandb_id(folder: RunFolder) -> str:
    """Return the folder's wandb run id, which stays the same however often the run is resumed."""
    path = folder.wandb / "run-id"
    if not path.exists():
        folder.wandb.mkdir(exist_ok=True)
        write_whole(path, (os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)).encode())
    return path.read_text()


class Trackers:
    def __init__(self, job: Job, folder: RunFolder, after_step: int) -> None:
        self._folder = folder
        self._open: dict[str, _Tracker] = {}
        for name, kind in (("tensorboard", _TensorBoard), ("wandb", _Wandb)):
            if getattr(job, name):
                with self._surviving(name):
                    self._open[name] = kind(job, folder, after_step)

    def log(self, records: list[dict[str, Any]]) -> None:
        # A tracker keeps times of its own.
        records = [{key: value for key, value in record.items() if key != TIME} for record in records]
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.log(records)

    def close(self, has_failed: bool) -> None:
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.close(has_failed)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            text = f"--{name} has failed: {error}. The run is not affected, and metrics.jsonl has every step."
            self._folder.messages.announce(Warned(text))
