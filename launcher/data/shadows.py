"""Lets the code that finds and opens token files work on a store's.

A shadow is a folder here with the names and sizes of a store's objects, and none of their content. Whatever reads a
file that may be in a store does so through this module.
"""

import os
import re
from pathlib import Path

from launcher.job.values import is_store_url
from launcher.problems import Refusal
from launcher.store.homes import data_home
from launcher.store.objects import SMALL_AT_ONCE, Bucket, Entry, ObjectGone


def _root() -> str:
    return str(data_home() / "shadows")


def _shadow_path(url: str) -> Path:
    scheme, _, rest = url.partition("://")
    return Path(_root(), scheme, rest.lstrip("/"))


def with_urls(text: str) -> str:
    """Return the text with each shadow's path replaced by its URL."""
    return re.sub(
        rf"{re.escape(_root())}/(\w+)/", lambda found: f"{found[1]}://{'/' if found[1] == 'file' else ''}", text
    )


def url_of(path: Path | str) -> str | None:
    """Return the URL of a file that is in a store, given by that URL or by its shadow."""
    url = with_urls(str(path)) if "/shadows/" in str(path) else str(path)
    return url if is_store_url(url) else None


def shadow_of(url: str) -> Path:
    """List what an object, a prefix, a folder or a pattern may stand for, and return the path that means it here."""
    folder = re.split(r"/[^/]*[*?[]", url)[0]
    if not _cast(folder, is_deep=True) and folder == url and "/" in url.partition("://")[2]:
        _cast(url.rpartition("/")[0], is_deep=False)
    return _shadow_path(url)


def _cast(url: str, *, is_deep: bool) -> bool:
    """Make the shadow of a prefix, and return whether that holds anything."""
    top, bucket = _shadow_path(url), Bucket(url)
    # A local store cannot list a file as if it were a folder.
    is_file = url.startswith("file://") and os.path.isfile(url.removeprefix("file://"))
    listed = {} if is_file else bucket.list(is_deep=is_deep)
    # Some tools leave an empty object for each folder.
    folders = {str(parent) for name in listed for parent in Path(name).parents}
    known = [*top.glob("**/*" if is_deep else "*")] if top.is_dir() else []
    for path in known:
        if path.is_file() and not _stands_for(path, listed.get(str(path.relative_to(top)))):
            path.unlink(missing_ok=True)
    for name, entry in listed.items():
        if name not in folders and not (top / name).exists():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            with (top / name).open("ab") as file:
                file.truncate(entry.size)
            os.utime(top / name, (0, 0))
    return bool(listed)


def _stands_for(path: Path, entry: Entry | None) -> bool:
    facts = path.stat()
    return entry is not None and facts.st_size == entry.size and int(facts.st_mtime) in (0, int(entry.written_at))


def fetched(path: Path) -> Path:
    """Return the path, with the content in place if it is a shadow. Use it only for a file that is read whole."""
    url = url_of(path)
    if url and path.is_file() and not path.stat().st_mtime:
        bucket, name = Bucket.holding(url)
        entry = bucket.stat(name)
        bucket.download(name, path)
        os.utime(path, (entry.written_at, entry.written_at) if entry else None)
    return path


def reads_at_once(path: Path | str) -> int:
    return SMALL_AT_ONCE if url_of(path) else 1


def size_of(path: Path | str) -> int:
    if not is_store_url(path):
        return os.stat(path).st_size
    bucket, name = Bucket.holding(str(path))
    if entry := bucket.stat(name):
        return entry.size
    raise FileNotFoundError(path)


def read_at(path: Path | str, start: int, length: int) -> bytes:
    """Return a stretch of a file, which is shorter at the file's end."""
    url = url_of(path)
    if url is None:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, start)
    if not is_store_url(path) and start >= size_of(path):
        return b""
    bucket, name = Bucket.holding(url)
    try:
        return bytes(bucket.read_range(name, start, length))
    except ObjectGone:
        raise Refusal(f"{url} has been removed while it was being read. Give the command again.") from None
