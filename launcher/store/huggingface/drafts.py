"""Writes a model's folder so that it appears only once it is whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DRAFT = ".gptlaunch-export-"


def is_free(out: Path) -> bool:
    """Return whether `out` is new or empty, apart from a mount point's lost+found and a killed export's draft."""
    if not out.is_dir():
        return not out.exists()
    return all(name == "lost+found" or name.startswith(_DRAFT) for name in os.listdir(out))


@contextlib.contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files appear in `out` once the block has ended without an error."""
    # A folder that is there already may be a mount point or someone's working folder, and so cannot be replaced.
    is_there = out.is_dir()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=out if is_there else out.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        yield draft
        if not is_there:
            draft.replace(out)
            return
        # Move the config last, since nothing takes the folder for a model without it.
        for path in sorted(draft.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")):
            path.rename(out / path.name)
