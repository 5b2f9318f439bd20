"""GPT-2: learned positions, LayerNorm, a GELU MLP of four times the width, and a tied output layer."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from launcher.divisibility import divisors, multiples_around, neighbours
from launcher.layout import Layout
from launcher.models.base import BlockActivations, BlockMessages, ModelSpec, Product
from launcher.models.tensors import Split, StartValues, TensorSpec
from launcher.problems import Fix, Problem

_DEVIATION = 0.02
_ZEROS = StartValues(constant=0.0)
_ONES = StartValues(constant=1.0)
# Each option's key in Hugging Face's config, and the value that transformers takes without it.
_CONFIG_KEYS = {
    "layers": ("n_layer", 12),
    "hidden": ("n_embd", 768),
    "heads": ("n_head", 12),
    "vocab": ("vocab_size", 50257),
    "max_positions": ("n_positions", 1024),
}
# Variations that the config allows, with the values at which it is our architecture.
_CONFIG_VARIATIONS: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}


class Gpt2(ModelSpec):
    family = "gpt2"
    title = "GPT-2"
    options = ("layers", "hidden", "heads", "vocab", "max_positions")
    huggingface_type = "gpt2"
    huggingface_prefix = "transformer."
    tied_tensor = "embedding.weight"

    def __init__(self, layers: int, hidden: int, heads: int, vocab: int, max_positions: int) -> None:
        self.layers = layers
        self.hidden = hidden
        self.heads = heads
        self.vocab = vocab
        self.max_positions = max_positions
        self.head_width = hidden // heads
        self.inner = 4 * hidden

    def input_tensors(self) -> list[TensorSpec]:
        return [
            self._table("embedding", "wte", self.vocab, Split.PADDED),
            self._table("positions", "wpe", self.max_positions, Split.WHOLE),
        ]

    def block_tensors(self, layer: int) -> list[TensorSpec]:
        ours, theirs = f"blocks.{layer}", f"h.{layer}"
        return [
            *self._norm(f"{ours}.norm1", f"{theirs}.ln_1"),
            *self._column_linear(f"{ours}.attention.qkv", f"{theirs}.attn.c_attn", 3 * self.hidden, projections=3),
            *self._row_linear(f"{ours}.attention.out", f"{theirs}.attn.c_proj", self.hidden),
            *self._norm(f"{ours}.norm2", f"{theirs}.ln_2"),
            *self._column_linear(f"{ours}.up", f"{theirs}.mlp.c_fc", self.inner),
            *self._row_linear(f"{ours}.down", f"{theirs}.mlp.c_proj", self.inner),
        ]

    def output_tensors(self) -> list[TensorSpec]:
        return self._norm("norm", "ln_f")

    def _table(self, ours: str, theirs: str, rows: int, split: Split) -> TensorSpec:
        start = StartValues(deviation=_DEVIATION)
        return _tensor(ours, theirs, "weight", (rows, self.hidden), split, start)

    def _norm(self, ours: str, theirs: str) -> list[TensorSpec]:
        return [
            _tensor(ours, theirs, "weight", (self.hidden,), Split.WHOLE, _ONES),
            _tensor(ours, theirs, "bias", (self.hidden,), Split.WHOLE, _ZEROS),
        ]

    def _column_linear(self, ours: str, theirs: str, outputs: int, projections: int = 1) -> list[TensorSpec]:
        start = StartValues(deviation=_DEVIATION)
        weight = _tensor(ours, theirs, "weight", (outputs, self.hidden), Split.EVENLY, start)
        bias = _tensor(ours, theirs, "bias", (outputs,), Split.EVENLY, _ZEROS)
        # All of Hugging Face's GPT-2 matrices are [in, out].
        return [
            weight._replace(is_transposed=True, fused_projections=projections),
            bias._replace(fused_projections=projections),
        ]

    def _row_linear(self, ours: str, theirs: str, inputs: int) -> list[TensorSpec]:
        # Each block adds two of these to the residual stream, whose variance must not grow with the depth.
        start = StartValues(deviation=_DEVIATION / math.sqrt(2 * self.layers))
        return [
            _tensor(ours, theirs, "weight", (inputs, self.hidden), Split.EVENLY, start),
            _tensor(ours, theirs, "bias", (self.hidden,), Split.WHOLE, _ZEROS),
        ]

    def block_products(self, mp: int) -> list[Product]:
        share = self.hidden / mp
        return [
            Product(self.hidden, 3 * share),
            Product(share, self.hidden),
            Product(self.hidden, 4 * share),
            Product(4 * share, self.hidden),
        ]

    @cached_property
    def block_activations(self) -> BlockActivations:
        """As counted by Korthikanti et al. (2022)."""
        norms_in_and_out = 4 * self.hidden
        attention_in_and_out = 4 * self.hidden
        gelu_in_and_out = 2 * self.inner
        return BlockActivations(
            saved_whole=norms_in_and_out,
            saved_split=attention_in_and_out + gelu_in_and_out,
            dropout_masks=2 * self.hidden,
            widest=self.inner,
        )

    @cached_property
    def block_messages(self) -> BlockMessages:
        return BlockMessages(
            column_layers=2, row_layers=2, norms=2, norm_values=2 * self.hidden, row_bias_values=self.hidden
        )

    def mp_sizes(self) -> list[int]:
        return divisors(self.heads)

    def check(self, layout: Layout, seq: int) -> Iterator[Problem]:
        if self.hidden % self.heads:
            counts = [heads for heads in divisors(self.hidden) if heads % layout.mp == 0] or divisors(self.hidden)
            fixes: list[Fix] = [{"heads": heads} for heads in neighbours(self.heads, counts)]
            fixes += [{"hidden": hidden} for hidden in multiples_around(self.hidden, self.heads)]
            yield Problem(
                f"--hidden {self.hidden} cannot be split evenly into --heads {self.heads}.",
                tuple(fixes),
                "head width",
                ("hidden", "heads"),
            )
        if layout.mp not in self.mp_sizes():
            adding_up = layout.mp_sizes_that_add_up()
            sizes = [size for size in self.mp_sizes() if size in adding_up] or [1]
            yield Problem(
                f"--mp {layout.mp} does not divide --heads {self.heads}, and each tensor rank takes whole heads. "
                f"Sizes that work: {', '.join(map(str, sizes))}.",
                tuple({"mp": size} for size in neighbours(layout.mp, sizes)),
                "heads per rank",
                ("heads", "mp"),
            )
        if seq > self.max_positions:
            yield Problem(
                f"--seq {seq} is longer than the model's {self.max_positions} positions.",
                ({"seq": self.max_positions}, {"max_positions": seq}),
                "positions",
                ("seq", "max_positions"),
            )

    def advise(self) -> Iterator[str]:
        if self.head_width % 8:
            yield f"The head width {self.head_width} is not a multiple of 8, so attention is slower on GPUs."

    def miniature(self, layers: int) -> dict[str, int]:
        # The vocabulary is odd, so that tensor ranks need padding as they do for GPT-2's 50,257.
        return {"layers": layers, "hidden": 64, "heads": 4, "vocab": 259}

    def megatron_flags(self) -> dict[str, Any]:
        return {"num-layers": self.layers, "hidden-size": self.hidden, "num-attention-heads": self.heads}

    def huggingface_config(self, dropout: float) -> dict[str, Any]:
        config: dict[str, Any] = {"model_type": self.huggingface_type, "architectures": ["GPT2LMHeadModel"]}
        for option, (key, _) in _CONFIG_KEYS.items():
            config[key] = self.shape[option]
        for key, allowed in _CONFIG_VARIATIONS.items():
            config[key] = allowed[0]
        return config | {"attn_pdrop": dropout, "embd_pdrop": dropout, "resid_pdrop": dropout}

    @classmethod
    def from_huggingface_config(cls, config: Mapping[str, Any]) -> Self:
        shape = {}
        for option, (key, default) in _CONFIG_KEYS.items():
            shape[option] = config.get(key, default)
            if type(shape[option]) is not int or shape[option] < 1:
                raise ValueError(f"has {key} = {config[key]!r}, which is not a whole number above 0")
        model = cls(**shape)
        for key, allowed in {**_CONFIG_VARIATIONS, "n_inner": (None, model.inner)}.items():
            if config.get(key, allowed[0]) not in allowed:
                raise ValueError(f"has {key} = {config[key]}, and our GPT-2 has {allowed[0]}")
        return model


def _tensor(ours: str, theirs: str, role: str, shape: tuple[int, ...], split: Split, start: StartValues) -> TensorSpec:
    """Matrices decay, and vectors do not."""
    huggingface_name = f"{Gpt2.huggingface_prefix}{theirs}.{role}"
    return TensorSpec(f"{ours}.{role}", shape, split, start, decays=len(shape) > 1, huggingface_name=huggingface_name)
