"""Notes each place where the host would have to wait for a real GPU."""

import inspect

# The host needs a value, or a size that depends on values.
_READS_VALUES = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2")
_OWNERS = ("launcher", "deepspeed", "colossalai")

# For each wait, the package that asked for it, and the function there.
noted = []
# Gloo fills these by a copy from the host, each time that it is waited for. NCCL has no such copy.
_scattered_into = set()


def _is_owner(module):
    return module.partition(".")[0] in _OWNERS and "pretend_gpu" not in module


def note(*args, **kwargs):
    frame = inspect.currentframe()
    while frame and not _is_owner(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame:
        noted.append(f"{frame.f_globals['__name__']}:{frame.f_code.co_name}")


def would_wait(name, args, kwargs):
    if name == "_reduce_scatter_base_":
        _scattered_into.add(args[0].data_ptr())
    if name == "copy_" and args[0].data_ptr() in _scattered_into:
        _scattered_into.remove(args[0].data_ptr())
        return False
    if name == "_to_copy":
        crosses = "device" in kwargs and kwargs["device"].type != args[0].device.type
        return crosses and not kwargs.get("non_blocking")
    if name == "copy_":
        is_non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        return args[0].device.type != getattr(args[1], "device", args[0].device).type and not is_non_blocking
    return name in _READS_VALUES and args[0].is_cuda
