"""What a model family has to say about itself, and what follows from that for any family."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple, Self

from launcher.layout import Layout, Stage
from launcher.models.tensors import TensorSpec, padded_rows
from launcher.problems import Problem


class Product(NamedTuple):
    """The sides of a weight matrix that each token is multiplied by, on one tensor rank."""

    inputs: float
    outputs: float


class BlockActivations(NamedTuple):
    """In values for each token, before tensor parallelism divides any of them. Attention's scores come on top."""

    # Saved for the backward pass. Every tensor rank holds these whole, unless sequence parallelism splits the tokens.
    saved_whole: int
    saved_split: int
    # Of one byte each, and held as `saved_whole` is.
    dropout_masks: int
    # The MLP's inner activation.
    widest: int


class BlockMessages(NamedTuple):
    """What makes a block's tensor ranks talk to each other."""

    column_layers: int
    row_layers: int
    norms: int
    # Under sequence parallelism, the values whose gradients are summed for each norm, and for each row layer.
    norm_values: int
    row_bias_values: int


class ModelSpec(ABC):
    """A model of one family and shape. Its torch side is `worker/model/FAMILY.py`."""

    family: ClassVar[str]
    title: ClassVar[str]
    # The job's options that decide the weights, in the constructor's order. Each is also an attribute.
    options: ClassVar[tuple[str, ...]]
    huggingface_type: ClassVar[str]
    # Older files leave this out of their tensors' names.
    huggingface_prefix: ClassVar[str] = ""

    layers: int
    hidden: int
    heads: int
    vocab: int
    head_width: int
    # The longest sequence that it can take.
    max_positions: int
    # The token table's name, if that is the output layer too. A pipeline's last stage then holds a copy.
    tied_tensor: str | None

    @abstractmethod
    def __init__(self, *shape: int) -> None: ...

    @abstractmethod
    def input_tensors(self) -> list[TensorSpec]:
        """Those before the first block."""

    @abstractmethod
    def block_tensors(self, layer: int) -> list[TensorSpec]:
        """Every block has the same shapes."""

    @abstractmethod
    def output_tensors(self) -> list[TensorSpec]:
        """Those after the last block, without a tied table."""

    @abstractmethod
    def block_products(self, mp: int) -> list[Product]: ...

    @property
    @abstractmethod
    def block_activations(self) -> BlockActivations: ...

    @property
    @abstractmethod
    def block_messages(self) -> BlockMessages: ...

    @abstractmethod
    def mp_sizes(self) -> list[int]:
        """The sizes of a tensor group that can share the model."""

    @abstractmethod
    def check(self, layout: Layout, seq: int) -> Iterator[Problem]: ...

    @abstractmethod
    def advise(self) -> Iterator[str]: ...

    @abstractmethod
    def miniature(self, layers: int) -> dict[str, int]:
        """The options of a model like this one that trains in seconds, and that two tensor ranks can share."""

    @abstractmethod
    def megatron_flags(self) -> dict[str, Any]:
        """The shape as Megatron's flags, without their dashes."""

    @abstractmethod
    def huggingface_config(self, dropout: float) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_huggingface_config(cls, config: Mapping[str, Any]) -> Self:
        """Raises ValueError for a variation that we do not train. Its text continues the model's name."""

    @property
    def shape(self) -> dict[str, Any]:
        """The settings with which a job has this very model."""
        return {"arch": self.family} | {name: getattr(self, name) for name in self.options}

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """By name, in the order of the forward pass."""
        listed = self.input_tensors()
        for layer in range(self.layers):
            listed += self.block_tensors(layer)
        listed += self.output_tensors()
        return {tensor.name: tensor for tensor in listed}

    @cached_property
    def parameters(self) -> int:
        """A tied table counts once, and padding not at all."""
        ends = sum(tensor.size for tensor in self.input_tensors() + self.output_tensors())
        return ends + self.layers * self.block_parameters(mp=1)

    @cached_property
    def block_matrices(self) -> list[int]:
        """The size of each of a block's matrices."""
        return [tensor.size for tensor in self.block_tensors(0) if len(tensor.shape) > 1]

    @cached_property
    def module_count(self) -> int:
        """The torch modules inside the whole model. A tensor's name is the path to it."""
        paths: set[tuple[str, ...]] = set()
        for name in self.tensors:
            parts = tuple(name.split("."))
            paths.update(parts[:depth] for depth in range(1, len(parts)))
        return len(paths)

    def block_parameters(self, mp: int) -> int:
        """On one tensor rank."""
        return _block_parameters(self, mp)

    def end_parameters(self, mp: int, stage: Stage) -> int:
        """What one tensor rank of a stage holds besides its blocks."""
        return _end_parameters(self, mp, stage.is_first, stage.is_last)

    def vocab_rows(self, mp: int) -> int:
        """Rows of the token table on each tensor rank."""
        return padded_rows(self.vocab, mp)

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_width

    def flops_per_token(self, seq: int) -> int:
        """Matrix operations of one forward and backward pass, without recomputation."""
        block = 2 * sum(self.block_matrices) + 4 * seq * self.attention_width
        logits = 2 * self.hidden * self.vocab
        return 3 * (self.layers * block + logits)


# The search asks for these two many thousand times.
@cache
def _block_parameters(model: ModelSpec, mp: int) -> int:
    return sum(tensor.size_on_rank(mp) for tensor in model.block_tensors(0))


@cache
def _end_parameters(model: ModelSpec, mp: int, is_first: bool, is_last: bool) -> int:
    held = []
    if is_first:
        held += model.input_tensors()
    elif is_last:
        held += [tensor for tensor in model.input_tensors() if tensor.name == model.tied_tensor]
    if is_last:
        held += model.output_tensors()
    return sum(tensor.size_on_rank(mp) for tensor in held)
