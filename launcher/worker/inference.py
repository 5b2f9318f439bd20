"""Runs a Hugging Face model folder with transformers for `eval` and `generate`, in the command's own process."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import functional

from launcher.problems import Failure, Refusal

_LOSS_ROWS = 256
_USUAL_TOKENS = 64


class Generation(NamedTuple):
    text: str
    tokens: int


class LoadedModel:
    def __init__(self, source: str, label: str, device: str) -> None:
        """Load the model. Pickled weights and a repository's own code are never loaded."""
        if device == "cuda" and not torch.cuda.is_available():
            raise Refusal(f"--device is cuda, and torch {torch.__version__} sees no GPU. Use --device cpu.")
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._source, self._label, self._device = source, label, device
        try:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # transformers passes on any error of the files that it reads.
            raise Refusal(f"transformers cannot load {label}: {_first_line(error)}") from None
        if missing := sorted(report["missing_keys"]):
            raise Refusal(f"{label} lacks the weights {missing[0]}. Download or save it again.")
        if hasattr(model, "set_experts_implementation"):
            # The grouped product takes only some widths, and in fp32 is no faster.
            model.set_experts_implementation("eager")
        try:
            self._model: Any = model.to(device)
        except torch.OutOfMemoryError:
            raise Failure(f"{label} does not fit on one GPU in fp32. Use --device cpu.") from None
        self.vocab: int = self._model.get_input_embeddings().num_embeddings
        self.positions: int | None = getattr(self._model.config, "max_position_embeddings", None)

    @torch.no_grad()
    def total_loss(self, windows: Iterable[Any]) -> float:
        """Return the loss summed over all but the first token of each window."""
        total = 0.0
        for window in windows:
            tokens = torch.from_numpy(window).to(self._device)
            logits = self._model(tokens[:-1].unsqueeze(0), use_cache=False).logits[0]
            for rows, targets in zip(logits.split(_LOSS_ROWS), tokens[1:].split(_LOSS_ROWS), strict=True):
                total += functional.cross_entropy(rows, targets, reduction="sum").item()
        return total

    def generate(
        self, prompt: str, max_tokens: int | None, temperature: float, seed: int, *, as_chat: bool
    ) -> Generation:
        try:
            # AutoTokenizer gives some model types their own tokenizer, whatever tokenizer.json says.
            tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(self._source)
        except Exception as error:
            raise Refusal(f"transformers cannot load the tokenizer of {self._label}: {_first_line(error)}") from None
        given = self._as_chat(tokenizer, prompt) if as_chat else tokenizer(prompt)["input_ids"]
        if max_tokens is None:
            max_tokens = _USUAL_TOKENS
            if self.positions:
                max_tokens = max(1, min(max_tokens, self.positions - len(given)))
        self._check_prompt(given, max_tokens)
        sampling: dict[str, Any] = {"do_sample": False}
        if temperature:
            sampling = {"do_sample": True, "temperature": temperature}
        torch.manual_seed(seed)
        inputs = torch.tensor([given], device=self._device)
        mask = torch.ones_like(inputs)
        whole = self._model.generate(inputs, attention_mask=mask, max_new_tokens=max_tokens, **sampling)[0].tolist()
        added = whole[len(given) :]
        # Decoded alone, the first new token would lose the space before it in some tokenizers.
        before, after = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (given, whole))
        if as_chat or not after.startswith(before):
            return Generation(tokenizer.decode(added, skip_special_tokens=True), len(added))
        return Generation(after.removeprefix(before), len(added))

    def _as_chat(self, tokenizer: Any, prompt: str) -> list[int]:
        if not tokenizer.chat_template:
            raise Refusal(f"{self._label} has no chat template. Leave --chat out.")
        messages = [{"role": "user", "content": prompt}]
        try:
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        except Exception as error:  # A template is a program, and can raise anything.
            raise Refusal(
                f"The chat template of {self._label} fails ({_first_line(error)}). Leave --chat out."
            ) from None
        return list(encoded["input_ids"])

    def _check_prompt(self, given: list[int], max_tokens: int) -> None:
        if not given:
            raise Refusal("--prompt has no tokens, and the model needs one to go on from. Give some text.")
        if max(given) >= self.vocab:
            raise Refusal(f"--prompt has token id {max(given)}, and {self._label} knows ids up to {self.vocab - 1}.")
        if self.positions and len(given) + max_tokens > self.positions:
            room = self.positions - len(given)
            fix = f"Use --max-tokens {room}." if room > 0 else "Shorten the prompt."
            raise Refusal(
                f"The prompt's {len(given)} tokens and --max-tokens {max_tokens} are more than the "
                f"{self.positions} positions of {self._label}. {fix}"
            )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
