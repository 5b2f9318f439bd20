"""Implements `--profile`: runs torch's profiler over some steps, on one rank at each end of the pipeline."""

import contextlib
import errno
import gzip
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from launcher.job.values import step_range
from launcher.store.files import reason, write_whole
from launcher.store.run.events import Noted, Warned
from launcher.store.run.folder import RunFolder
from launcher.store.run.profile import Profile, RankProfile
from launcher.worker.monitoring import trace
from launcher.worker.ranks import Ranks


class Profiler:
    def __init__(self, ranks: Ranks, folder: RunFolder) -> None:
        job = ranks.job
        self._ranks, self._folder, self._on_gpu = ranks, folder, job.device == "cuda"
        self._wanted = step_range(job.profile) if job.profile else range(0)
        self._is_chosen = ranks.rank in job.layout.pipeline_ends(0)
        self._steps: list[int] = []
        self._profile: profile | None = None

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step in self._wanted:
            self._steps.append(step)
        if not (self._steps and self._is_chosen):
            yield
            return
        if step == self._steps[0]:
            with self._warning_of_failure():
                self._start()
        with record_function(trace.STEP):
            yield
            # Wait, so that the step's kernels lie within its range.
            self._wait_for_gpu()

    def _start(self) -> None:
        activities = [ProfilerActivity.CPU]
        if self._on_gpu:
            activities.append(ProfilerActivity.CUDA)
        self._wait_for_gpu()
        started = profile(activities=activities)
        started.start()
        self._profile = started

    def _wait_for_gpu(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def getting_batch(self) -> contextlib.AbstractContextManager[object]:
        return record_function(trace.DATA) if self._profile else contextlib.nullcontext()

    @property
    def has_all_steps(self) -> bool:
        return bool(self._steps) and self._steps[-1] == self._wanted[-1]

    def finish(self) -> None:
        """Write what has been profiled so far, if anything has. Every rank must call this."""
        if not self._steps:
            return
        own = None
        with self._warning_of_failure():
            own = self._write_trace()
        if ranks := list(filter(None, self._ranks.gather(own))):
            summary = Profile(self._steps[0], self._steps[-1], ranks)
            for line in (*summary.describe(), f"The traces are in {self._folder.profile}, for Perfetto to open."):
                self._folder.messages.announce(Noted(line))
            with self._warning_of_failure():
                summary.write(self._folder.profile)
        self._steps = []

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """Turn an error into a warning, since a profile is not worth ending the job for."""
        try:
            yield
        except Exception as error:
            cause = reason(error) if isinstance(error, OSError) else repr(error)
            self._folder.messages.announce(Warned(f"Cannot write the profile in {self._folder.profile}: {cause}."))

    def _write_trace(self) -> RankProfile | None:
        taken, self._profile = self._profile, None
        if taken is None:
            return None
        taken.stop()
        self._folder.profile.mkdir(exist_ok=True)
        # torch puts the path into the JSON unescaped, so a path that the user chose is not safe.
        with tempfile.TemporaryDirectory() as scratch:
            exported = Path(scratch, "trace.json")
            taken.export_chrome_trace(str(exported))
            if not exported.exists():
                raise OSError(errno.EIO, f"torch could not export its trace to {tempfile.gettempdir()}")
            content = exported.read_bytes()
        name = f"steps-{self._steps[0]}-{self._steps[-1]}-rank-{self._ranks.rank}.json.gz"
        write_whole(self._folder.profile / name, gzip.compress(content, compresslevel=1))
        seconds = trace.seconds_by_part(json.loads(content)["traceEvents"], on_gpu=self._on_gpu)
        return RankProfile(self._ranks.rank, {part: total / len(self._steps) for part, total in seconds.items()})
