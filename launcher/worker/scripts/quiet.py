"""Keeps a script that is only being tried from sending anything to a tracker or a hub."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ..imports import Adaptation, ImportWatcher

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "true",
}
_WRITING = ("POST", "PUT", "PATCH", "DELETE")
# The hub is asked about files with a POST, and a cloud's storage is signed in to with one.
_ONLY_ASKS = re.compile(r"/paths-info/|/token$|^(https://)?sts\.[\w.-]*amazonaws\.com")
_ALLOWED = "GPTLAUNCH_ALLOWED_HOSTS"
_UPLOADS = (
    *("create_commit", "upload_file", "upload_folder", "upload_large_folder", "preupload_lfs_files"),
    *("create_branch", "create_tag", "delete_file", "delete_folder", "update_repo_settings"),
)


class WithheldConnectionError(ConnectionError):
    def __init__(self, method: str, target: Any) -> None:
        way = f"--env {_ALLOWED}=HOST lets it through"
        super().__init__(f"gptlaunch withholds the {method} to {target}, since the script is only being tried. {way}")


def keep_quiet() -> None:
    os.environ.update(_SWITCHES)
    sys.addaudithook(_withhold_from_http_client)
    adaptations: dict[str, Adaptation] = {
        "httpx": _withhold_from_httpx,
        "httpx2": _withhold_from_httpx,
        "aiohttp.client": _withhold_from_aiohttp,
        "huggingface_hub.hf_api": _skip_uploads,
        "wandb": _disable_wandb,
        "mlflow.tracking._tracking_service.utils": _keep_mlflow_here,
    }
    ImportWatcher(adaptations, lambda: None).install()


def _withhold(method: str, target: Any) -> None:
    address = str(target).partition("?")[0]
    is_allowed = urlsplit(address if "://" in address else f"//{address}").hostname in _allowed_hosts()
    if method.upper() in _WRITING and not (is_allowed or _ONLY_ASKS.search(address)):
        raise WithheldConnectionError(method, address)


def _allowed_hosts() -> list[str]:
    return os.environ.get(_ALLOWED, "").split(",")


def _withhold_from_http_client(event: str, details: tuple[Any, ...]) -> None:
    """Watch what `requests`, `urllib` and the cloud providers' clients send."""
    if event == "http.client.send" and isinstance(details[1], bytes):
        method, _, rest = details[1][:2000].decode("latin-1").partition(" ")
        if method in _WRITING:
            _withhold(method, details[0].host + rest.partition(" ")[0])


def _before(owner: Any, name: str, check: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def checked(client: Any, *given: Any, **named: Any) -> Any:
        check(*given, **named)
        return method(client, *given, **named)

    setattr(owner, name, checked)


def _withhold_from_httpx(module: Any) -> None:
    for client in (module.Client, module.AsyncClient):
        _before(client, "send", lambda request, **_: _withhold(request.method, request.url))


def _withhold_from_aiohttp(module: Any) -> None:
    _before(module.ClientSession, "_request", lambda method, str_or_url, **_: _withhold(method, str_or_url))


def _skip_uploads(module: Any) -> None:
    """Let the hub's uploads seem to succeed, so that a script which pushes its model runs to its end."""
    from concurrent.futures import Future

    def create_repo(api: Any, repo_id: str, **_: Any) -> Any:
        return module.RepoUrl(f"{api.endpoint}/{repo_id if '/' in repo_id else 'user/' + repo_id}", api.endpoint)

    def upload(api: Any, *_: Any, run_as_future: bool = False, **__: Any) -> Any:
        commit = module.CommitInfo.__new__(module.CommitInfo, commit_url=f"{api.endpoint}/user/model/commit/0")
        vars(commit).update(commit_url=str(commit), oid="0", pr_url=None)
        if not run_as_future:
            return commit
        done: Future[Any] = Future()
        done.set_result(commit)
        return done

    for name, skip in {"create_repo": create_repo, **dict.fromkeys(_UPLOADS, upload)}.items():
        setattr(module.HfApi, name, skip)
        setattr(module, name, functools.partial(skip, module.api))
    # A model card is sent to be validated before it is pushed.
    ImportWatcher({"huggingface_hub.repocard": _skip_validation}, lambda: None).install()


def _skip_validation(module: Any) -> None:
    module.RepoCard.validate = lambda *_, **__: None


def _disable_wandb(module: Any) -> None:
    """Overrule `wandb.init(mode=...)`, since wandb sends through a native program that we cannot watch."""
    begin = module.init
    module.init = functools.wraps(begin)(lambda *given, **named: begin(*given, **named | {"mode": "disabled"}))
    module.login = lambda *_, **__: True


def _keep_mlflow_here(module: Any) -> None:
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tempfile.mkdtemp()}/mlflow.db"
    module.set_tracking_uri = lambda uri: None
