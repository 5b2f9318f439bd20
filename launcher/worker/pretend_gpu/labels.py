"""Labels host memory as a GPU's. Import this before torch, which asks only once whether there is CUDA."""

import ctypes
from typing import Any

from .build import built_library

HOST = -1

# These calls are too short to be worth releasing the GIL for.
_library = ctypes.PyDLL(str(built_library()))
for _function in (_library.label_tensor, _library.label_storage):
    _function.argtypes = (ctypes.c_void_p, ctypes.c_int)

current_card = _library.get_card
set_card = _library.set_card
current_stream = _library.get_stream
set_stream = _library.set_stream
register_cards = _library.register_cards
reserve_large_blocks_only = _library.reserve_large_blocks_only
label_tensor = _library.label_tensor


def label(tensor: Any, card: int) -> None:
    label_tensor(tensor._cdata, card)


def label_storage(storage: Any, card: int) -> None:
    _library.label_storage(storage._cdata, card)
