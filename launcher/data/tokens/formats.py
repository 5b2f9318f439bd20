"""Opens a file of tokens in any tool's format, and checks it against what it says of itself."""

import io
import os
import struct
from pathlib import Path

import numpy as np

from launcher.data.foreign import LLM_C_TYPES, NPY, head_of, refuse_if_no_tokens
from launcher.data.shadows import read_at
from launcher.data.tokens.megatron import TokenFile, open_token_file
from launcher.problems import Refusal

_LLM_C_HEADER_BYTES = 1024
_UNSIGNED = {2: "uint16", 4: "uint32"}


def open_tokens(path: Path, token_dtype: str | None) -> TokenFile:
    """Open a token file of any format. `token_dtype` is for a file that does not state its type."""
    stem, suffix = os.path.splitext(path)
    if suffix == ".bin" and (os.path.exists(f"{stem}.idx") or os.path.exists(f"{stem}.gptlaunch.json")):
        return open_token_file(Path(stem))
    head, size = head_of(path), path.stat().st_size
    if suffix == ".ds" and (described := _open_datatrove(path, head, size)):
        return described
    if size == 0:
        raise Refusal(f"{path} is empty. Copy or prepare it again.")
    if NPY.startswith(head[: len(NPY)]):
        return _open_npy(path, head, size)
    if dtype := LLM_C_TYPES.get(int.from_bytes(head[:4], "little")):
        return _open_llm_c(path, head, size, dtype)
    refuse_if_no_tokens(path, head, may_be_bytes=token_dtype == "uint8")
    return _open_bare(path, head, size, token_dtype)


def _require_size(file: TokenFile, size: int, stated_by: str) -> TokenFile:
    expected = file.offset + file.tokens * np.dtype(file.dtype).itemsize
    if size != expected:
        state = "is cut short" if size < expected else "is too long"
        raise Refusal(
            f"{file.path} {state}: it has {size:,} bytes, and {stated_by} says {file.tokens:,} tokens of "
            f"{file.dtype}, which come to {expected:,}. Copy it again."
        )
    return file


def _open_llm_c(path: Path, head: bytes, size: int, dtype: str) -> TokenFile:
    if size < _LLM_C_HEADER_BYTES:
        raise Refusal(f"{path} is cut short, within llm.c's header. Copy it again.")
    (count,) = struct.unpack_from("<I", head, 8)
    return _require_size(TokenFile(path, dtype, count, {}, _LLM_C_HEADER_BYTES), size, "its header")


def _open_npy(path: Path, head: bytes, size: int) -> TokenFile:
    content = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(content) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_by_column, dtype = read(content)
    except Exception:  # NumPy reads the header as Python, and passes on whatever that raises.
        raise Refusal(f"{path} is cut short or damaged, within NumPy's header. Copy it again.") from None
    if dtype.kind not in "iu":
        raise Refusal(f"{path} holds values of {dtype}, and token ids are integers. Save one array of integers.")
    if is_by_column:
        raise Refusal(f"{path} is stored column by column. Save `numpy.ascontiguousarray` of it.")
    name = dtype.name if dtype.isnative else dtype.str
    return _require_size(TokenFile(path, name, int(np.prod(shape)), {}, content.tell()), size, "its header")


def _open_datatrove(path: Path, head: bytes, size: int) -> TokenFile | None:
    """Open a .ds file of datatrove, or return None if neither its metadata nor its index is there."""
    tokenizer = width = count = None
    stated_by = f"{path}.metadata"
    try:
        if os.path.exists(stated_by):
            first, second = head_of(Path(stated_by)).decode().splitlines()[:2]
            tokenizer, _, stated_width = first.partition("|")
            width, count = int(stated_width or 0), int(second)
        elif os.path.exists(stated_by := f"{path}.index"):
            count = _end_of_last_document(stated_by)
    except ValueError:
        raise Refusal(f"{stated_by} is not as datatrove writes it. Copy it again.") from None
    if count is None:
        return None
    # Older metadata, and the index, give only the number of tokens.
    if not width:
        width = 4 if size > 2 * count or _looks_wide(head) else 2
    if width not in _UNSIGNED:
        raise Refusal(f"{stated_by} says that a token has {width} bytes, and datatrove writes 2 or 4. Copy it again.")
    name = None if tokenizer == "Unknown Tokenizer" else tokenizer
    return _require_size(TokenFile(path, _UNSIGNED[width], count, {}, tokenizer_name=name), size, stated_by)


def _end_of_last_document(index: str) -> int:
    size = os.path.getsize(index)
    if size % 8:
        raise ValueError
    return int.from_bytes(read_at(index, max(0, size - 8), 8), "little")


def _open_bare(path: Path, head: bytes, size: int, token_dtype: str | None) -> TokenFile:
    if token_dtype is None and path.suffix != ".bin":
        raise Refusal(
            f"{path} holds bare tokens, and does not state their type. "
            f"They look like {_likely_type(head)}: if they are, give --token-dtype {_likely_type(head)}."
        )
    # A bare .bin is nanoGPT's.
    dtype = token_dtype or "uint16"
    if token_dtype is None and _looks_wide(head):
        raise Refusal(
            f"{path} seems to hold {_likely_type(head)} tokens, but without an .idx it reads as uint16. "
            f"Copy its .idx too, or give --token-dtype {_likely_type(head)}."
        )
    count, rest = divmod(size, np.dtype(dtype).itemsize)
    if rest:
        raise Refusal(
            f"{path} has {size:,} bytes, which is no whole number of {dtype} tokens. Copy it again, or check "
            "--token-dtype."
        )
    likely = _likely_type(head)
    is_in_doubt = np.dtype(likely).itemsize > max(2, np.dtype(dtype).itemsize)
    return TokenFile(path, dtype, count, {}, states_type=False, looks_like=likely if is_in_doubt else None)


def _looks_wide(head: bytes) -> bool:
    """Return whether the tokens look wider than 16 bits.

    No vocabulary is so large that the upper half of a 32-bit id holds more than a few bits.
    """
    halves = np.frombuffer(head, np.uint16, len(head) // 2)
    if len(halves) < 64:
        return False
    lower, upper = halves[0::2], int(halves[1::2].max())
    if upper > 7:
        return False
    return bool(lower.max() > (255 if upper else 0) or upper <= 3 < np.median(lower))


def _likely_type(head: bytes) -> str:
    if not _looks_wide(head):
        return "uint16"
    words = np.frombuffer(head, np.uint32, len(head) // 4)
    return "int32" if words[1::2].any() else "int64"
