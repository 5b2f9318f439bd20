"""Tells an error that the real job would have too from one that only the rehearsal has."""

import ast
import contextlib
import errno
import linecache
import re
import subprocess
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..pretend_gpu.errors import BrokenRule, Unsupported
from ..pretend_gpu.places import OURS, is_plumbing, line_of

_NEEDS_A_CARD = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|libcuda|libnvidia|NVML|active drivers|_cuda_[a-z]|"
    "from the 'CUDA' backend|ATen_cuda|CUDA driver|CUDA_HOME|dummy base class|The rehearsal is out of|"
    "without CUDA|no rule registered for H|cudart|nvrtc|nvidia-smi|nvcc|Storage device not recognized",
    re.IGNORECASE,
)
_NEEDS_THE_NETWORK = re.compile(
    "Connect(ion)?(Error|Timeout)|OfflineMode|gaierror|URLError|ProxyError|ReadTimeout|LocalEntryNotFound"
)
# A mistake of these kinds does not depend on any value.
_STATIC = (NameError, ImportError, AttributeError, TypeError, SyntaxError, BrokenRule)
_OF_WHAT_IS_MISSING = (LookupError, ZeroDivisionError, UnboundLocalError, FileNotFoundError)


class Blame(NamedTuple):
    error: str
    is_jobs_fault: bool
    # This is the path that the script was kept from writing to.
    denied_path: str | None = None
    is_childs_error: bool = False


def blame(error: BaseException, watch: Any) -> Blame:
    frames = list(traceback.walk_tb(error.__traceback__))
    text = traceback.format_exception_only(error)[0].strip()[:2000]
    if isinstance(error, BrokenRule):
        text = f"RuntimeError: {error}"
    elif isinstance(error, SystemExit):
        text = f"The script exited with {error.code!r}"
    if lines := _telling_lines(frames):
        text = f"{text.rstrip('.')} (at {lines})"
    for cause in _causes(error):
        if isinstance(cause, Unsupported):
            return Blame(f"The rehearsal cannot go on: {cause} (at {lines}).", False)
        if isinstance(cause, OSError) and cause.errno in (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EACCES):
            return Blame(f"{text}.", False, str(cause.filename or "a file"))
    if doubt := _doubt(error, frames, watch):
        return Blame(f"{text}. {doubt}", False)
    is_childs = isinstance(error, subprocess.CalledProcessError | SystemExit)
    return Blame(f"{text}.", True, is_childs_error=is_childs)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _telling_lines(frames: list[tuple[FrameType, int]]) -> str:
    """Return the innermost line outside torch, and the user's own line that led to it."""
    outside = [(frame, number) for frame, number in frames if not is_plumbing(frame.f_code.co_filename)]
    own = [(frame, number) for frame, number in outside if "-packages/" not in frame.f_code.co_filename]
    return ", from ".join(dict.fromkeys(line_of(*place) for place in outside[-1:] + own[-1:]))


def _doubt(error: BaseException, frames: list[tuple[FrameType, int]], watch: Any) -> str | None:
    """Return why the real job may not have this error, if there is a reason."""
    causes = list(_causes(error))
    if any(_NEEDS_A_CARD.search(str(cause)) for cause in causes):
        return "That needs a real GPU."
    if any(_NEEDS_THE_NETWORK.search(type(cause).__name__) for cause in causes):
        return "That needs a connection which this machine lacks, or which a rehearsal does not make."
    if any(isinstance(cause, MemoryError) or getattr(cause, "errno", 0) == errno.ENOSPC for cause in causes):
        return "This machine has run out of room."
    innermost = frames[-1][0].f_code if frames else None
    is_in_mechanism = innermost and innermost.co_filename.startswith((OURS + "pretend_gpu", OURS + "rehearsal"))
    if is_in_mechanism and not isinstance(error, BrokenRule | OSError):
        return "That is in the rehearsal's own code."
    if watch and watch.has_cut_training and frames and _may_need_more_steps(error, frames[-1][0]):
        return "It came after the rehearsal had cut the training short, and later steps might have prevented it."
    if watch is None or isinstance(error, _STATIC):
        return None
    if isinstance(error, OSError) and not watch.has_trained:
        return None
    is_about_files = isinstance(error, OSError | ValueError) or type(error).__name__ == "CheckpointException"
    if is_about_files and watch.has_trained and re.search("checkpoint|ckpt", str(error)):
        return "The real job would have saved more checkpoints than the rehearsal has."
    if watch.doubt:
        return str(watch.doubt)
    if watch.has_read_made_up and frames and any(map(watch.may_be_made_up, _values_tested(*frames[-1]))):
        return "The condition there depends on a value that the rehearsal has made up."
    return None


def _may_need_more_steps(error: BaseException, frame: FrameType) -> bool:
    """Return whether the error is about something that is missing, which a later step could have made."""
    if isinstance(error, NameError) and not isinstance(error, UnboundLocalError):
        names = (node for node in _nodes_of(frame) if isinstance(node, ast.Name))
        return any(node.id == error.name and isinstance(node.ctx, ast.Store) for node in names)
    return isinstance(error, _OF_WHAT_IS_MISSING) or bool(re.search(r"NoneType|\bempty\b|at least one", str(error)))


def _nodes_of(frame: FrameType) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError):
        yield from ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename))))


def _values_tested(frame: FrameType, number: int) -> Iterator[Any]:
    """Yield the values of the variables in the conditions that have led to a line."""
    for node in _nodes_of(frame):
        if isinstance(node, ast.If | ast.Assert) and node.lineno <= number <= (node.end_lineno or 0):
            for name in ast.walk(node.test):
                if isinstance(name, ast.Name):
                    yield frame.f_locals.get(name.id)
