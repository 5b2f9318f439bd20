"""The one training loop."""

import os
import platform
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

import launcher
from launcher.data.order import seed_from
from launcher.data.samples import Samples
from launcher.data.streams import PARTS, Stream
from launcher.job.spec import Job
from launcher.store.run_folder import RunFolder
from launcher.worker import adam
from launcher.worker.engines import make_engine
from launcher.worker.ranks import Ranks
from launcher.worker.recorder import Recorder, mean_over_replicas, peak_memory
from launcher.worker.rendered import read_config
from launcher.worker.restore import restore
from launcher.worker.state import Position, State


class Trainer:
    def __init__(self, folder: RunFolder, config_file: Path) -> None:
        self.folder, self.signal_received = folder, 0
        saved = folder.read_job()
        config, self.job = read_config(config_file, Job.from_json(saved))
        self.saved_job = saved | self.job.to_json()
        self.ranks = Ranks(self.job)
        if self.ranks.rank == 0 and "GPTLAUNCH_SUPERVISED" not in os.environ:
            self._claim_folder()
        streams = [Stream.from_json(stream) for stream in saved["inputs"]["data"]]
        self.training, self.validation, self.test = (Samples(self.job, streams, part, folder.path) for part in PARTS)
        self.engine = make_engine(self.job, config, self.ranks)
        self.state = State(self.engine)
        self.position = restore(self.state, folder, saved["inputs"])
        self.saved_at = time.monotonic()

    def _claim_folder(self) -> None:
        """What the supervisor would have done, for launch.sh run by hand."""
        self._lock = self.folder.lock()
        self.folder.clear_control()
        if self.folder.read_status().get("state") == "completed" and not self.job.checkpoint_dir:
            self.folder.announce(
                "note", text=f"The finished run's results are now in {self.folder.set_aside_results()}."
            )

    def run(self) -> None:
        job, first_step, stop_signal = self.job, self.position.step + 1, 0
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda received, _: setattr(self, "signal_received", received))
        recorder = Recorder(job, self.ranks, self.folder, self.position.step)
        batches = self.training.read_ahead(self.position.samples, self.ranks.data_rank)
        while self.position.step < job.steps and not stop_signal:
            step = self.position.step + 1
            rate = self.engine.set_learning_rate(step)
            for chunk in self.engine.chunks:
                chunk.begin_step(seed_from(job.seed, "dropout", step, self.ranks.data_rank))
            recorder.add(step, rate, *self.engine.train(self._on_device(next(batches))))
            self.position = Position(step, self.position.samples + job.global_batch)
            stop_signal = self._after_step(recorder, is_first=step == first_step)
        is_done = self.position.step >= job.steps
        if is_done and job.log_format == "megatron" and job.eval_steps and (held_out := self.test or self.validation):
            loss = self._evaluate(held_out)
            if self.ranks.rank == 0:
                self.folder.announce("tested", loss=loss)
        if self.ranks.rank == 0:
            outcome = {"state": "completed"} if is_done else {"state": "interrupted", "signal": stop_signal}
            self.folder.update_status(step=self.position.step, **outcome)
        recorder.close()
        self.ranks.largest(0)

    def _on_device(self, share: NDArray[np.int64]) -> Tensor:
        tokens = torch.from_numpy(share)
        return tokens.pin_memory().to(self.ranks.device, non_blocking=True) if self.job.device == "cuda" else tokens

    def _after_step(self, recorder: Recorder, is_first: bool) -> int:
        """Reports, validates and saves as due. Returns the signal that asks for a stop, or 0."""
        job, step = self.job, self.position.step
        stop_signal, save_is_due, peak = self.ranks.largest(
            self._stop_signal(), self._save_is_due(), peak_memory(self.ranks.device)
        )
        is_last = step == job.steps
        is_scheduled = is_last or (job.eval_every and step % job.eval_every == 0)
        validates = is_scheduled and job.eval_steps and self.validation
        if is_first or is_last or stop_signal or save_is_due or validates or step % job.log_every == 0:
            records = recorder.collect(peak)
            if validates:
                records[-1]["val_loss"] = self._evaluate(self.validation)
            if is_first:
                self._report_ranks()
            recorder.write(records)
            # A diverged model must not push a good checkpoint out of --keep.
            if job.save and (is_last or stop_signal or save_is_due) and not recorder.non_finite_streak:
                self._save()
            recorder.restart_clock()
        return stop_signal

    def _stop_signal(self) -> int:
        if self.ranks.rank > 0:
            return self.signal_received
        self.folder.heartbeat.touch()
        return self.signal_received or self.folder.stop_requested()

    def _save_is_due(self) -> bool:
        every = self.job.save_every
        if isinstance(every, str):
            return 0 < float(every.removesuffix("s")) <= time.monotonic() - self.saved_at
        return every > 0 and self.position.step % every == 0

    def _save(self) -> None:
        path = self.state.save(self.folder.checkpoints(self.job), self.position, self.saved_job, self.folder.tokenizer)
        self.saved_at = time.monotonic()
        if path:
            self.folder.announce("saved", step=self.position.step, path=str(path))

    @torch.no_grad()
    def _evaluate(self, samples: Samples) -> float:
        """Always the same samples, so that one validation can be compared with the next."""
        for chunk in self.engine.chunks:
            chunk.eval()
        firsts = range(0, self.job.eval_steps * self.job.global_batch, self.job.global_batch)
        batches = (self._on_device(samples.share(first, self.ranks.data_rank)) for first in firsts)
        losses = mean_over_replicas([*map(self.engine.evaluate, batches)], self.ranks)
        for chunk in self.engine.chunks:
            chunk.train()
        return sum(losses) / len(losses)

    def _report_ranks(self) -> None:
        reports = self.ranks.gather(
            {
                "rank": self.ranks.rank,
                "pid": os.getpid(),
                "device": str(self.ranks.device),
                "parameters_held": self.engine.parameters_held(),
                "master_weight_bytes": sum(slab.values.nbytes for slab in self.engine.slabs()),
                "optimizer_state_bytes": adam.state_bytes(self.engine.optimizer),
            }
        )
        if reports:
            self.folder.update_status(state="running", error=None, versions=_versions(), ranks=reports)


def _versions() -> dict[str, Any]:
    frameworks = [name for name in ("torch", "deepspeed", "colossalai", "bitsandbytes") if name in sys.modules]
    found: dict[str, str] = {name: str(sys.modules[name].__version__) for name in frameworks}
    return {"gptlaunch": launcher.__version__, "python": platform.python_version(), **found}


def main() -> None:
    Trainer(RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent), Path(os.environ["GPTLAUNCH_CONFIG"])).run()
    dist.destroy_process_group()
