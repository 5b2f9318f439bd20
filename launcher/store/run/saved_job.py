"""Defines `job.json`, which holds a resolved job and its inputs. Each checkpoint's manifest holds a copy."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from launcher.job.options import LAYOUT_OPTIONS, MODEL_OPTIONS, OPTIONS
from launcher.job.secrets import FREE_TEXT, masked, secrets_in
from launcher.job.spec import Job
from launcher.migrations import Format, run_id_of
from launcher.problems import Refusal
from launcher.programs import program_of
from launcher.store.run.streams import Stream

# These are checked on reading: even describing a job computes with them, and a file can be edited by hand.
_DESCRIBED = (*LAYOUT_OPTIONS, *MODEL_OPTIONS, "steps", "log_every", "backend")


class Parent(NamedTuple):
    """Names the run that another has branched off."""

    out: str
    run_id: str


class RunInputs(NamedTuple):
    """Holds what the launch found out for the ranks. An earlier release may have noted less."""

    data: tuple[Stream, ...] = ()
    # Identifies the config as it was rendered, so that an edit by hand can be detected.
    config: str | None = None
    run_id: str | None = None
    # What the run continues from until it has saved, and whose metrics lead up to that.
    resume: str | None = None
    parent: Parent | None = None
    # The weights of --init-from: one of our checkpoints, or Hugging Face's files.
    init_checkpoint: str | None = None
    init_files: tuple[str, ...] = ()
    # The steps up to this one were made by another run or layout.
    own_speeds_after: int | None = None
    # The keys of the config that a script's Trainer may decide, with the values that they were rendered with.
    auto_keys: dict[str, Any] | None = None
    # In a checkpoint's copy: the options in which a secret has been replaced.
    masked_options: Sequence[str] = ()
    # For each source that the job no longer reads, by its label: the share of it that was trained on.
    dropped_data: Mapping[str, float] = {}
    # The options that the user has set, and that a script must not contradict.
    demands: dict[str, Any] | None = None
    # The folders that a script is told to save into.
    script_folders: Sequence[str] = ()
    # These inputs had yet to be written, so all that was derived from them is only a stand-in.
    awaited: Sequence[str] = ()

    @property
    def first_weights(self) -> tuple[str, ...]:
        if self.init_checkpoint:
            return (self.init_checkpoint,)
        return self.init_files

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RunInputs":
        known = {name: saved[name] for name in cls._fields if saved.get(name) is not None}
        known["data"] = tuple(map(Stream.from_json, known.get("data", ())))
        known["init_files"] = tuple(known.get("init_files", ()))
        if "parent" in known:
            known["parent"] = Parent(**known["parent"])
        return cls(**known)

    def to_json(self) -> dict[str, Any]:
        document = {name: value for name, value in self._asdict().items() if value not in (None, ())}
        document["data"] = [stream.to_json() for stream in self.data]
        if self.parent:
            document["parent"] = self.parent._asdict()
        return document


class SavedJob:
    def __init__(self, document: dict[str, Any], label: object = "the saved job") -> None:
        # Kept whole, since it is also read as a job file, and copied into checkpoints.
        self.document = document
        self._label = label

    @classmethod
    def of(
        cls, job: Job, derived: Iterable[str], inputs: RunInputs, estimate: Mapping[str, Any] | None = None
    ) -> "SavedJob":
        """Build the document for a job. Derived values are stored twice, so that an edit to one can be detected."""
        settings = job.to_json()
        return cls(
            {
                "format": Format.JOB.version,
                **settings,
                "derived": {name: settings[name] for name in sorted(derived) if name in settings},
                "inputs": inputs.to_json(),
                "estimate": estimate,
            }
        )

    @cached_property
    def job(self) -> Job:
        job = Job.from_json(self.document)
        for name in _DESCRIBED:
            value = getattr(job, name)
            if value is None and OPTIONS[name].default is None:
                continue
            try:
                parsed = OPTIONS[name].kind.parse(value)
            except ValueError as wanted:
                raise Refusal(f"{name} in {self._label} must be {wanted}. Fix that file.") from None
            if isinstance(value, str) and parsed != value:
                job = job.changed(**{name: parsed})
        return job

    @cached_property
    def inputs(self) -> RunInputs:
        try:
            return RunInputs.from_json(self.document.get("inputs", {}))
        except (AttributeError, KeyError, TypeError):
            raise Refusal(f'"inputs" in {self._label} is not as gptlaunch wrote it. Restore that file.') from None

    @property
    def estimate(self) -> dict[str, Any] | None:
        """Return the estimate as `plan --json` prints it, or None for a script or a run of gptlaunch 0.1."""
        return self.document.get("estimate")

    @property
    def run_id(self) -> str:
        return self.inputs.run_id or run_id_of(self.document)

    @property
    def saves_by_default(self) -> bool:
        """Return whether --save-every was left at its default."""
        return bool(self.document.get("derived", {}).get("save_every") == self.job.save_every)

    @property
    def open_options(self) -> set[str]:
        """Return the options whose values are only stand-ins, since a script has its own."""
        return program_of(self.job).options_open(self.job, self.document.get("derived", {}))

    def without_stand_ins(self) -> dict[str, Any]:
        """Return the document as `job.json` holds it, with null for what only a script can say."""
        return self.document | dict.fromkeys(self.document.keys() & self.open_options)

    def without_secrets(self) -> "SavedJob":
        """Return the saved job with its secrets masked, so that it may travel with a checkpoint."""
        hidden = {name: masked(self.document[name]) for name in FREE_TEXT if secrets_in(self.document.get(name))}
        if not hidden:
            return self
        inputs = self.inputs._replace(masked_options=tuple(hidden))
        return SavedJob(self.document | hidden | {"inputs": inputs.to_json()})

    def with_job(self, job: Job) -> "SavedJob":
        return SavedJob(self.document | job.to_json())
