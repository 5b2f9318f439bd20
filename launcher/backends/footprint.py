"""The terms in which a backend tells the planner what it keeps in memory, and ZeRO's arithmetic for them."""

from typing import NamedTuple

from launcher.job.spec import Job
from launcher.units import BYTES


class Holdings(NamedTuple):
    """In parameters: what one rank of a stage holds of the model, before ZeRO divides it."""

    total: int
    one_block: int
    # All that is not in a block.
    ends: int
    layers: int
    # Over how many ranks the optimizer's state is divided. Experts that are spread have fewer, which lowers it.
    shards: float

    @property
    def live(self) -> int:
        """What ZeRO 3 has gathered at least: the ends, the block at work, and the next one."""
        return self.ends + min(2, self.layers) * self.one_block


class States(NamedTuple):
    parameters: float
    gradients: float
    optimizer: float


class Footprint(NamedTuple):
    """In bytes."""

    states: States
    # Whole copies of sharded layers.
    gathered: float = 0
    lasting_buffers: float = 0
    # Held only during the optimizer's step, when the activations are gone.
    step_buffers: float = 0
    # The least that the backward pass holds on top of what was saved for it.
    backward_buffers: float = 0


def moment_bytes(job: Job) -> float:
    """For each parameter. In 8 bits, each block of 256 also has two fp32 scales."""
    return 2 + 8 / 256 if job.optimizer == "adamw8bit" else 8


def zero_states(count: float, stage: int, shards: float, widths: States) -> States:
    """The ZeRO paper's arithmetic, for `widths` bytes per parameter."""
    return States(
        parameters=count * widths.parameters / (shards if stage >= 3 else 1),
        gradients=count * widths.gradients / (shards if stage >= 2 else 1),
        optimizer=count * widths.optimizer / (shards if stage >= 1 else 1),
    )


def states_with_masters(job: Job, held: Holdings) -> States:
    """For a framework that keeps fp32 master weights beside the ones that compute."""
    optimizer_bytes = moment_bytes(job)
    if job.precision != "fp32" or job.zero > 0:
        optimizer_bytes += BYTES["fp32"]
    stage = job.zero
    if stage == 0 and held.shards > 1:
        stage = 1
    widths = States(BYTES[job.precision], BYTES[job.grad_dtype], optimizer_bytes)
    return zero_states(held.total, stage, held.shards, widths)


def widened_gradients(job: Job, held: Holdings) -> float:
    """The fp32 copy that the optimizer's step makes of its share of 16-bit gradients."""
    if job.grad_dtype == "fp32":
        return 0
    return BYTES["fp32"] * held.total / held.shards


def with_sums_of_our_own(job: Job, held: Holdings, states: States) -> tuple[States, float]:
    """Return the states and the step's buffers where the trainer keeps fp32 sums only between micro-batches."""
    if job.precision == "fp32":
        return states, 0
    narrow = BYTES[job.precision] * held.total
    if job.accum == 1:
        states = states._replace(gradients=narrow)
    # By the optimizer's step the sums have been rounded, and it widens its share of them again.
    return states, max(0, narrow + BYTES["fp32"] * held.total / held.shards - states.gradients)
