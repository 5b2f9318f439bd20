"""Lets torch work with tensors that say they are on a GPU, where there is none.

`rules.py` computes their values on the host, under CUDA's rules. `hollow.py` skips that for large tensors, so that a
job of any size can run, and `ledger.py` notes what the job allocates. These modules may run in a script's interpreter,
so they import relatively, and need only torch.
"""
