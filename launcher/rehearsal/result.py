"""Turns a rehearsed rank's record into the verdict and the figures that users see."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from launcher.plan.hardware import Hardware
from launcher.plan.memory import HOST_PROCESS_BYTES
from launcher.preflight.check import CheckedJob
from launcher.rehearsal.timing import step_seconds
from launcher.units import GIB

FITS, DOES_NOT_FIT, FAILS, UNKNOWN = "fits", "does not fit", "fails", "unknown"
EXIT_CODES = {FITS: 0, DOES_NOT_FIT: 1, FAILS: 1, UNKNOWN: 2}
_IS_MISSING = re.compile(r"ModuleNotFoundError|ImportError|FileNotFoundError|KeyError: '[A-Z0-9_]+'")
_FIGURES = (
    *("peak_bytes", "needed_bytes", "memory_bytes", "host_memory_bytes", "parameters", "trainable_parameters"),
    *("flops_per_step", "step_time_s", "time_s", "overhead_bytes", "reserved_bytes", "phase_peak_bytes"),
    *("peak_at", "batch_shapes"),
)
_NO_STEP = (
    "The script ended without a step of any torch optimizer, so its training was not seen. If it starts the training "
    "through a launcher of its own, give --script the file that trains."
)


def runtime_bytes(hardware: Hardware) -> dict[str, int]:
    """Return what a GPU holds outside torch's allocator. NCCL makes its buffers for a single rank too."""
    return dict.fromkeys(("cuda_context", "nccl"), round(hardware.runtime_gib * GIB / 2))


class Result:
    def __init__(self, checked: CheckedJob, record: Mapping[str, Any], rank: int, log: Sequence[str]) -> None:
        self.checked, self.record, self.rank, self.log = checked, record, rank, log
        self.job, self.hardware = checked.job, checked.target.hardware

    @property
    def has_figures(self) -> bool:
        return self.outcome in (FITS, DOES_NOT_FIT)

    @property
    def overheads(self) -> dict[str, int]:
        waste = self.record["least_reserved_bytes"] - self.record["peak_bytes"]
        return {"allocator": waste, **runtime_bytes(self.hardware)}

    @property
    def needed_bytes(self) -> int:
        return int(self.record["peak_bytes"] + sum(self.overheads.values()))

    @property
    def fullness(self) -> float:
        return self.needed_bytes / (self.hardware.memory_gib * GIB)

    @property
    def _missing_source(self) -> str | None:
        """Return the option that the rehearsal has left out, if it may provide what the script has missed."""
        if not _IS_MISSING.match(self.record.get("error", "")):
            return None
        if self.job.image:
            return "--image"
        return "--setup" if self.job.setup else None

    @property
    def need(self) -> str:
        hardware = self.hardware
        return f"{self.needed_bytes / GIB:,.1f} GiB of each {hardware.name}'s {hardware.memory_gib:,.1f}"

    @property
    def host_shortage(self) -> str | None:
        needed_gib, has_gib = sum(self.host_parts.values()) / GIB, self.hardware.host_memory_gib
        if needed_gib <= has_gib:
            return None
        return (
            f"Each host needs about {needed_gib:,.0f} GiB, and is taken to have {has_gib:,.0f}. "
            "If it has more, set host_memory_gib in a hardware file."
        )

    @cached_property
    def outcome(self) -> str:
        if self.record.get("is_jobs_fault") and not self._missing_source:
            return FAILS
        # The job would have run out of memory before it got to what we could not rehearse.
        if "peak_bytes" in self.record and self.fullness > 1:
            return DOES_NOT_FIT
        return UNKNOWN if self.error else FITS

    @property
    def error(self) -> str | None:
        if path := self.record.get("denied_path"):
            return (
                f"{self.record['error']} A rehearsal may not write to {path}. Have the script write below {{out}}, "
                "or name that folder among its arguments."
            )
        if source := self._missing_source:
            return f"{self.record['error']} The job may get that from {source}, which a rehearsal leaves out."
        if "error" in self.record:
            return str(self.record["error"])
        if not self.record["steps"]:
            return _NO_STEP
        piling, runs_out = self._piling()
        return piling if runs_out else None

    def _piling(self) -> tuple[str | None, bool]:
        """Describe the results that a loop keeps on the GPU, and return whether they would fill it within an epoch."""
        if not self.record.get("pile") or self.fullness > 1:
            return None, False
        kept, steps_left = self.record["pile"]
        steps = round((self.hardware.memory_gib * GIB - self.needed_bytes) / kept)
        text = (
            f"Each step keeps {kept / 2**20:,.1f} MiB more on the GPU. Unless the script frees that, it runs out of "
            f"memory after about {steps:,} steps."
        )
        return text, steps < (steps_left or 0)

    @property
    def warnings(self) -> list[str]:
        return list(filter(None, (self.host_shortage, self._piling()[0]))) if self.has_figures else []

    @cached_property
    def seconds(self) -> dict[str, float]:
        if not self.job.script and self.checked.estimate:
            # The planner knows a pipeline's bubble, and what our trainer overlaps.
            return self.checked.estimate.seconds
        return step_seconds(self.record["work"], self.job, self.hardware)

    @property
    def step_time_s(self) -> float | None:
        return sum(self.seconds.values()) if self.record.get("steps") else None

    @property
    def host_parts(self) -> dict[str, int]:
        parts = {"tensors": self.record["host_bytes"] * self.job.gpus, "runtime": HOST_PROCESS_BYTES * self.job.gpus}
        if self.job.script:
            # Only one rank gathers a model to save it.
            parts["tensors"] = self.record["host_bytes"] + self.record["host_training_bytes"] * (self.job.gpus - 1)
        return parts

    @property
    def made_up(self) -> list[str]:
        places: dict[str, list[str]] = {}
        for what, where in self.record.get("made_up", ()):
            places.setdefault(what, []).extend(filter(None, [where]))
        return [f"{what}, at {', '.join(lines)}" if lines else what for what, lines in places.items()]

    @property
    def not_rehearsed(self) -> list[str]:
        job, items = self.job, list(self.record.get("not_rehearsed", ()))
        if job.image:
            items.append("the image: the rehearsal has this machine's own packages")
        if job.setup:
            items.append("the commands of --setup")
        if "launch.sh.j2" in job.template_texts:
            items.append("your own launch.sh")
        if job.resume:
            items.append("loading the checkpoint: the rehearsal begins at the first step")
        if job.compile and not job.script:
            items.append("--compile: the model ran as it is, which usually takes more memory")
        if self.record.get("steps") == 1:
            items.append("a second step, which would begin with the optimizer's state in place")
        return items

    @property
    def global_batch(self) -> int | None:
        """Return the samples of a step of the Trainer's."""
        settings = self.record.get("settings")
        return settings["batch"] * settings["accum"] * self.job.world_size if settings else None

    def _counts(self) -> dict[str, Any]:
        job, model = self.job, self.record.get("model") or {}
        if not job.script:
            count = job.model_spec.parameters
            return {"parameters": count, "trainable_parameters": count, "flops_per_step": job.flops_per_step}
        counts = {name: model.get(name) for name in ("parameters", "trainable_parameters")}
        flops = self.record["work"].get("model_flops")
        return counts | {"flops_per_step": flops and round(flops * job.world_size)}

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"outcome": self.outcome, **dict.fromkeys(_FIGURES)}
        if self.has_figures:
            record = self.record
            document |= {
                "peak_bytes": record["peak_bytes"],
                "needed_bytes": self.needed_bytes,
                "memory_bytes": {"total": record["peak_bytes"], **record["parts"]},
                "host_memory_bytes": {"total": sum(self.host_parts.values()), **self.host_parts},
                **self._counts(),
                "step_time_s": self.step_time_s,
                "time_s": self.seconds if self.step_time_s else None,
                "overhead_bytes": self.overheads,
                "reserved_bytes": record["reserved_bytes"],
                "phase_peak_bytes": record["peaks"],
                "peak_at": {"rank": self.rank, **record["peak_at"]},
                "batch_shapes": record["shapes"],
            }
        document |= {"hardware": self.hardware.name, "made_up": self.made_up, "not_rehearsed": self.not_rehearsed}
        return document | {"error": self.error}
