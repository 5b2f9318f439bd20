"""Says of host memory that it is a GPU's. Import this before torch, which asks only once whether there is CUDA."""

import contextlib
import ctypes
import os

from tests.support.pretend_gpu import LIBRARY_VARIABLE

HOST = -1

_library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
for _function in (_library.label_tensor, _library.label_storage):
    _function.argtypes = (ctypes.c_void_p, ctypes.c_int)

current_card = _library.get_card
set_card = _library.set_card


def label(tensor, card):
    _library.label_tensor(tensor._cdata, card)


@contextlib.contextmanager
def on_host(tensors):
    """Takes the labels off, for as long as a CPU kernel works on them."""
    cards = [tensor.device.index for tensor in tensors]
    for tensor in tensors:
        label(tensor, HOST)
    try:
        yield
    finally:
        for tensor, card in zip(tensors, cards, strict=True):
            label(tensor, card)


@contextlib.contextmanager
def storage_on_host(storage):
    card = storage.device.index if storage.device.type == "cuda" else HOST
    _library.label_storage(storage._cdata, HOST)
    try:
        yield
    finally:
        _library.label_storage(storage._cdata, card)
