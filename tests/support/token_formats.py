"""Writes tokens as other tools do."""

import struct
from pathlib import Path

import numpy as np

from launcher.data.tokens.megatron import TokenWriter


def llm_c(path, tokens, magic=20240520, version=1, dtype=np.uint16):
    header = struct.pack("<256i", magic, version, len(tokens), *[0] * 253)
    Path(f"{path}.bin").write_bytes(header + tokens.astype(dtype).tobytes())


def llm_c_wide(path, tokens):
    llm_c(path, tokens, 20240801, 7, np.uint32)


def npy(dtype):
    return lambda path, tokens: np.save(f"{path}.npy", tokens.astype(dtype))


def bare(suffix, dtype):
    return lambda path, tokens: tokens.astype(dtype).tofile(f"{path}{suffix}")


def datatrove(dtype, metadata=True):
    def write(path, tokens):
        tokens.astype(dtype).tofile(f"{path}.ds")
        np.array([len(tokens) // 2, len(tokens)], "<u8").tofile(f"{path}.ds.index")
        if metadata:
            Path(f"{path}.ds.metadata").write_text(f"some/tokenizer|{np.dtype(dtype).itemsize}\n{len(tokens)}\n1.00 kT")

    return write


def megatron(path, tokens):
    writer = TokenWriter(Path(path), 100_000)
    with writer.writing():
        writer.append(tokens)
        writer.end_document()
