"""The run folder: where each file lives, and the small files through which ranks and supervisor talk."""

import contextlib
import errno
import fcntl
import json
import os
import time
from pathlib import Path
from typing import IO, Any

from launcher.job.problems import Refusal
from launcher.job.sources import parse_json
from launcher.job.spec import Job
from launcher.job.textfile import read_small_file
from launcher.store.files import read_json_lines, write_json, write_whole

STATUS_FORMAT = 1


def new_run_path() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}").absolute()


def _take_lock(file: IO[bytes]) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        # `gptlaunch status` holds it for an instant, to see whether anyone else does.
        time.sleep(0.1)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.job_file = self.path / "job.json"
        self.metrics = self.path / "metrics.jsonl"
        self.status_file = self.path / "status.json"
        self.tokenizer = self.path / "tokenizer.json"
        self.tensorboard = self.path / "tensorboard"
        self.wandb = self.path / "wandb"
        self.launch_script = self.path / "launch.sh"
        self.logs = self.path / "logs"
        self.launcher_log = self.logs / "launcher.log"
        self.batch_script = self.path / "job.sbatch"
        self.slurm_log = self.logs / "slurm.log"
        self.control = self.path / ".control"
        self.events = self.control / "events.jsonl"
        self.heartbeat = self.control / "heartbeat"
        self.slurm_job = self.control / "slurm-job"
        self.peers = self.control / "peers"
        self._lock = self.control / "lock"
        self._stop_request = self.control / "stop"

    def holds_run(self) -> bool:
        return self.job_file.is_file()

    def is_unused(self) -> bool:
        # A fresh file system's mount point holds lost+found.
        return not self.path.exists() or set(os.listdir(self.path)) <= {self.control.name, "lost+found"}

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def checkpoints(self, job: Job) -> Path:
        return Path(job.checkpoint_dir) if job.checkpoint_dir else self.path / "checkpoints"

    def read_job(self) -> dict[str, Any]:
        return parse_json(read_small_file(self.job_file, "saved job"), self.job_file)

    def lock(self) -> IO[bytes]:
        """Claims the folder until the returned file is closed."""
        self.control.mkdir(parents=True, exist_ok=True)
        file = self._lock.open("ab")
        try:
            _take_lock(file)
        except OSError as error:
            # Some parallel file systems are mounted without locks; training there beats refusing to.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                file.close()
                raise Refusal(f"Another job is writing to {self.path}. Stop it first, or give another --out.") from None
        return file

    def is_locked(self) -> bool:
        """True also where the file system has no locks, and so cannot tell."""
        try:
            with self._lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def read_status(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.status_file.read_text()))
        except (FileNotFoundError, ValueError):
            return {}

    def update_status(self, **changes: Any) -> None:
        blank = {"format": STATUS_FORMAT, "state": "running", "error": None, "versions": {}, "ranks": []}
        write_json(self.status_file, blank | self.read_status() | changes)

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_json_lines(self.metrics)[0]

    def last_metrics(self) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError, IndexError, ValueError), self.metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            return dict(json.loads(file.read().split(b"\n")[-2]))
        return None

    def metrics_size_through(self, step: int) -> int:
        """Bytes of `metrics.jsonl` that hold the steps up to `step`."""
        size = 0
        with contextlib.suppress(FileNotFoundError, ValueError), self.metrics.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                size += len(line)
        return size

    def announce(self, kind: str, **details: Any) -> None:
        """Tells the supervisor, if there is one, and the rank's log."""
        event = json.dumps({"kind": kind, **details})
        print(event, flush=True)
        with self.events.open("a") as file:
            file.write(event + "\n")

    def request_stop(self, signal_number: int) -> None:
        write_whole(self._stop_request, str(signal_number).encode())

    def stop_requested(self) -> int:
        """The number of the signal that asked for a stop, or 0."""
        try:
            return int(self._stop_request.read_bytes())
        except FileNotFoundError:
            return 0

    def exit_records(self) -> list[dict[str, Any]]:
        """How ranks ended, as `worker/boot.py` wrote it down."""
        return [json.loads(path.read_text()) for path in self.control.glob("exit-*.json")]

    def clear_control(self) -> None:
        for path in self.control.iterdir():
            if path not in (self._lock, self.slurm_job, self.peers):
                path.unlink(missing_ok=True)

    def set_aside_results(self) -> Path:
        """Moves a finished run's results out of the way of a new one, and returns where to."""
        earlier = self.path / "earlier"
        target = earlier / str(len(list(earlier.glob("*"))) + 1)
        target.mkdir(parents=True)
        for path in (self.metrics, self.status_file, self.path / "checkpoints", self.tensorboard, self.wandb):
            if path.exists():
                path.rename(target / path.name)
        return target
