"""Keeps weights from being downloaded, and made-up values out of the caches that real jobs read."""

import functools
import glob
import hashlib
import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..pretend_gpu.build import cache_folder

_PICKLED_WEIGHTS = ("pytorch_model*.bin", "consolidated*.pth", "*.ckpt", "*.gguf", "*.onnx*", "*.h5", "*.msgpack")
_READERS = 16


class NotDownloaded(OSError):
    """Reports a file of weights whose shapes cannot be read without the whole of it."""


def adapt_downloads(module: Any, rehearsal: Any) -> None:
    download = module.hf_hub_download
    signature = inspect.signature(download)

    @functools.wraps(download)
    def download_header(*given: Any, **named: Any) -> Any:
        asked = signature.bind_partial(*given).arguments | named
        name = Path(asked["filename"])
        is_pickled = any(map(name.match, _PICKLED_WEIGHTS))
        if asked.get("repo_type") not in (None, "model") or not (is_pickled or name.suffix == ".safetensors"):
            return download(*given, **named)
        try:
            return download(**asked | {"local_files_only": True, "force_download": False})
        except FileNotFoundError:
            if asked.get("local_files_only") or module.constants.HF_HUB_OFFLINE:
                raise
        if not is_pickled:
            return _sparse_copy(module, asked)
        # A snapshot may hold the same weights in several formats.
        if sys._getframe(1).f_code.co_name.startswith("_inner"):
            return ""
        raise NotDownloaded(f"A rehearsal does not download {name}.")

    module.hf_hub_download = download_header


def _sparse_copy(module: Any, asked: dict[str, Any]) -> str:
    """Return a file with the header of the hub's file, and its settings, but no weights."""
    place = {name: asked.get(name) for name in ("subfolder", "revision", "endpoint")}
    url = module.hf_hub_url(asked["repo_id"], asked["filename"], **place)
    found = module.get_hf_file_metadata(url, token=asked.get("token"))
    key = hashlib.sha256(f"{found.etag} {found.size}".encode()).hexdigest()[:24]
    copy = cache_folder() / "headers" / key / Path(asked["filename"]).name
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        draft = copy.with_suffix(f".{os.getpid()}.part")
        _fetch_header(url, asked.get("token"), draft)
        draft.replace(copy)
    if not asked.get("local_dir"):
        return str(copy)
    link = Path(asked["local_dir"], asked.get("subfolder") or "", asked["filename"])
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(copy)
    return str(link)


def _fetch_header(url: str, token: Any, target: Path) -> None:
    from .weight_files import holds_settings, read_header, write_sparse

    header, start = read_header(_RemoteFile(url, token))

    def content(name: str) -> bytes:
        first, end = header[name]["data_offsets"]
        return _RemoteFile(url, token, start + first).read(end - first)

    names = [name for name, entry in header.items() if name != "__metadata__" and holds_settings(entry)]
    with ThreadPoolExecutor(_READERS) as readers:
        write_sparse(target, header, dict(zip(names, readers.map(content, names), strict=True)))


class _RemoteFile:
    def __init__(self, url: str, token: Any, position: int = 0) -> None:
        self._url, self._token, self._position = url, token, position

    def read(self, size: int) -> bytes:
        utils = sys.modules["huggingface_hub.utils"]
        if not size:
            return b""
        headers = utils.build_hf_headers(token=self._token) | {
            "Range": f"bytes={self._position}-{self._position + size - 1}"
        }
        response = utils.get_session().get(self._url, headers=headers)
        utils.hf_raise_for_status(response)
        # A mirror may ignore the range, and send the whole file.
        start = 0 if response.status_code == 206 else self._position
        self._position += size
        return bytes(response.content[start : start + size])


def adapt_transformers(module: Any, _: Any) -> None:
    """Give transformers the files that stand in for weights. It would look for them in the hub's cache."""
    find = getattr(module, "cached_files", None)

    def find_headers(path_or_repo_id: Any, filenames: list[str], *given: Any, **named: Any) -> Any:
        assert find
        is_weights = all(name.endswith((".safetensors", "pytorch_model.bin")) for name in filenames)
        if os.path.isdir(path_or_repo_id) or not is_weights:
            return find(path_or_repo_id, filenames, *given, **named)
        passed = {name: named.get(name) for name in ("revision", "token", "cache_dir", "subfolder", "local_files_only")}
        try:
            with ThreadPoolExecutor(_READERS) as readers:
                download = functools.partial(module.hf_hub_download, str(path_or_repo_id), **passed)
                return list(readers.map(download, filenames))
        except NotDownloaded:
            raise
        except Exception:
            # transformers has its own way to report each failure, and to try another name.
            return find(path_or_repo_id, filenames, *given, **named)

    if find:
        module.cached_files = functools.wraps(find)(find_headers)


def adapt_datasets(module: Any, rehearsal: Any) -> None:
    """Send what `map` and generators make to the scratch folder, since a model's made-up outputs may be among them."""
    usual_path = module.Dataset._get_cache_file_path

    def scratch_path(dataset: Any, fingerprint: str) -> str:
        path = Path(usual_path(dataset, fingerprint))
        if glob.glob(glob.escape(str(path.with_suffix(""))) + "*"):
            return str(path)
        return str(Path(rehearsal.brief["scratch"], path.name))

    generate = module.Dataset.from_generator

    @functools.wraps(generate)
    def generate_into_scratch(*given: Any, **named: Any) -> Any:
        call = inspect.signature(generate).bind(*given, **named)
        call.arguments["cache_dir"] = rehearsal.brief["scratch"]
        return generate(*call.args, **call.kwargs)

    module.Dataset._get_cache_file_path = scratch_path
    module.Dataset.from_generator = staticmethod(generate_into_scratch)
