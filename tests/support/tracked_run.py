"""Really runs a script, and prints its peak memory as measured without the rehearsal's ledger.

`tracked_run.py cpu SCRIPT ARGS` has torch's profiler watch a plain CPU run. `tracked_run.py labelled SCRIPT ARGS` runs
the script's CUDA branches with real kernels and real ranks, and sums up the live storages after every operator.
"""

import itertools
import runpy
import sys
import weakref

way, sys.argv = sys.argv[1], sys.argv[2:]


def under_the_profiler():
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        runpy.run_path(sys.argv[0])
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def with_labels():
    from tests.support.pretend_gpu import over_gloo

    over_gloo.install()
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
    from torch.utils._pytree import tree_leaves

    if sys.argv[1].startswith("zero"):
        import deepspeed.comm.torch  # noqa: F401
    storages, peaks = weakref.WeakSet(), [0]

    class Tracker(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if any(map(is_traceable_wrapper_subclass, tree_leaves(args))):
                return NotImplemented
            result = operator(*args, **(kwargs or {}))
            made = [leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor and leaf.is_cuda]
            storages.update(tensor.untyped_storage() for tensor in made)
            peaks.append(sum(storage.nbytes() for storage in storages))
            return result

    over_gloo.enforce_rules()
    with Tracker():
        runpy.run_path(sys.argv[0])
    return max(peaks)


print({"cpu": under_the_profiler, "labelled": with_labels}[way](), flush=True)
