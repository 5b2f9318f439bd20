"""Notes every block that a job allocates on its GPU, and what each storage holds."""

from collections import Counter
from typing import Any

import torch

from . import labels
from .allocator import Block, rounded
from .places import Place, here

_current_node: Any = torch._C._current_autograd_node
_graph_task = torch._C._current_graph_task_id
_PART_MADE_IN = {
    **dict.fromkeys(("forward", "backward"), "activations"),
    "evaluation": "evaluation",
    "saving": "saving",
}


def is_in_backward() -> bool:
    return bool(_graph_task() != -1)


class Ledger:
    def __init__(self) -> None:
        # A block stands here once as it is allocated, and again as it is freed. None is a call of `empty_cache`.
        self.events: list[Block | None] = []
        # Whoever follows the job sets this. The backward pass is recognised here.
        self.stage = "set-up"
        self.live = self.peak = 0
        # The last of these leaves out the set-up and the saves, in which rank 0 often holds more than the others.
        self.host_live = self.host_peak = self.host_training_peak = 0
        self.peaks: Counter[str] = Counter()
        self.peak_phase, self.peak_place, self.peak_node = self.stage, Place("", ""), ""
        self._follows_backward = self._was_in_backward = False
        self._events_to_peak = self._backward_passes = 0

    def note_phase(self) -> str:
        """Return the job's phase, and count a backward pass that has ended since the last call."""
        if is_in_backward():
            self._was_in_backward = True
            return "backward"
        if self._was_in_backward:
            self._was_in_backward, self._follows_backward = False, True
            self._backward_passes += 1
        # Clipping and reducing the gradients count with the optimizer's step.
        return "optimizer" if self.stage == "forward" and self._follows_backward else self.stage

    def begin_forward(self) -> None:
        self._follows_backward = self.note_phase() == "backward"

    def allocate(self, size: int, part: str = "") -> Block:
        phase = self.note_phase()
        block = Block(rounded(size), labels.current_stream(), phase, part, self._backward_passes)
        self.events.append(block)
        self.live += block.size
        if self.live > self.peaks[phase]:
            self.peaks[phase] = self.live
        if self.live > self.peak:
            self.peak, self._events_to_peak = self.live, len(self.events)
            self.peak_phase, self.peak_place = phase, here()
            self.peak_node = node.name() if (node := _current_node()) else ""
        return block

    def free(self, block: Block) -> None:
        block.freed_after = self._backward_passes if self.note_phase() == "backward" else None
        self.events.append(block)
        self.live -= block.size

    def pass_through(self, size: int, part: str = "") -> None:
        """Note a block that a kernel allocates and frees by itself."""
        self.free(self.allocate(size, part))

    def empty_cache(self) -> None:
        self.events.append(None)

    def change_host(self, size: int) -> None:
        self.host_live += size
        self.host_peak = max(self.host_peak, self.host_live)
        if self.stage in ("forward", "optimizer"):
            self.host_training_peak = max(self.host_training_peak, self.host_live)

    def live_results(self) -> set[Block]:
        """Return the blocks that hold what a loop has computed in its steps and between them."""
        alive = _alive_after(self.events)
        return {block for block in alive if part_of(block) == "activations" or block.made_in == "between steps"}

    def parts_at_peak(self) -> dict[str, int]:
        parts: Counter[str] = Counter()
        for block in _alive_after(self.events[: self._events_to_peak]):
            parts[part_of(block)] += block.size
        return dict(parts.most_common())

    def most_activations(self) -> int:
        alive: set[Block] = set()
        live = most = 0
        for block in filter(None, self.events):
            if part_of(block) == "activations":
                alive ^= {block}
                live += block.size if block in alive else -block.size
                most = max(most, live)
        return most


def _alive_after(events: list[Block | None]) -> list[Block]:
    return [block for block, count in Counter(events).items() if block and count == 1]


def part_of(block: Block) -> str:
    if block.part:
        return block.part
    if block.made_in == "backward" and block.freed_after != block.made_after:
        return "gradients"
    return _PART_MADE_IN.get(block.made_in, "buffers")


LEDGER = Ledger()


class Contents:
    """Describes what a storage holds. It hangs on the storage's Python object, which lives as long as the storage."""

    __slots__ = ("block", "fill", "host_bytes", "is_hollow", "is_made_up", "part")

    def __init__(self, size: int, is_on_gpu: bool) -> None:
        self.block: Block | None = None
        self.host_bytes = 0
        self.part = ""
        # A hollow storage has never been written. Each of its values is taken to be `fill`.
        self.is_hollow = False
        self.fill: float = 1
        # Its values follow from those of a hollow one.
        self.is_made_up = False
        self.resize(size, is_on_gpu)

    def resize(self, size: int, is_on_gpu: bool) -> None:
        before = self.block
        if before and before.size == rounded(size):
            return
        self.block = LEDGER.allocate(size, self.part) if size and is_on_gpu else None
        if before:
            LEDGER.free(before)
        if not is_on_gpu:
            LEDGER.change_host(size - self.host_bytes)
            self.host_bytes = size

    def count_as(self, part: str) -> None:
        self.part = part
        if self.block:
            self.block.part = part

    def __del__(self, ledger: Ledger = LEDGER) -> None:
        if self.block:
            ledger.free(self.block)
        ledger.host_live -= self.host_bytes


def contents_of(storage: Any) -> Contents | None:
    contents: Contents | None = storage.__dict__.get("contents")
    return contents


def adopt(tensor: Any, is_on_gpu: bool) -> Contents:
    """Return the description of a tensor's storage, which is entered in the ledger if it is new."""
    storage = tensor.untyped_storage()
    contents: Contents | None = storage.__dict__.get("contents")
    if contents is None:
        contents = storage.contents = Contents(storage.nbytes(), is_on_gpu)
    return contents
