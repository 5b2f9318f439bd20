"""The model's own parameter names and shapes, which checkpoints use on every backend.

Every tensor that tensor parallelism splits is laid out so that the split runs along its first axis. What any
rank holds of any tensor is therefore one stretch of the flattened whole, and a checkpoint is a set of stretches.
"""

from launcher.job.spec import Job

EMBEDDING = "embedding.weight"
_SPLIT_ENDINGS = (EMBEDDING, "qkv.weight", "qkv.bias", "out.weight", "up.weight", "up.bias", "down.weight")


def is_tensor_split(name: str) -> bool:
    return name.endswith(_SPLIT_ENDINGS)


def weight_shapes(job: Job) -> dict[str, tuple[int, ...]]:
    hidden = job.hidden
    block = {
        "norm1.weight": (hidden,),
        "norm1.bias": (hidden,),
        "attention.qkv.weight": (3 * hidden, hidden),
        "attention.qkv.bias": (3 * hidden,),
        "attention.out.weight": (hidden, hidden),
        "attention.out.bias": (hidden,),
        "norm2.weight": (hidden,),
        "norm2.bias": (hidden,),
        "up.weight": (4 * hidden, hidden),
        "up.bias": (4 * hidden,),
        "down.weight": (4 * hidden, hidden),
        "down.bias": (hidden,),
    }
    return {
        EMBEDDING: (job.vocab, hidden),
        "positions.weight": (job.max_positions, hidden),
        **{f"blocks.{layer}.{name}": shape for layer in range(job.layers) for name, shape in block.items()},
        "norm.weight": (hidden,),
        "norm.bias": (hidden,),
    }
