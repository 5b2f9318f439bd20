"""Finds the files of a Hugging Face repository, by hub name or in a local folder."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.problems import Refusal, brief

GPT2 = "openai-community/gpt2"


class NotDownloaded(Exception):
    """Signals that a file would have to be downloaded, and no host may be contacted."""


class HubAccess(NamedTuple):
    # True where no host may be contacted, as in a dry run.
    offline: bool = False
    # The job's secret variables, such as HF_TOKEN or a proxy with its password.
    secrets: Mapping[str, str] = {}


ONLINE = HubAccess()
OFFLINE = HubAccess(offline=True)


def find_file(source: str, name: str, hub: HubAccess) -> Path | None:
    """Return the file's local path, downloading it if needed, or None if the source lacks it."""
    if source.startswith("/"):
        if not Path(source).exists():
            raise Refusal(f"{source} does not exist. Check the path.")
        return Path(source, name) if Path(source, name).is_file() else None
    repository = _repository(source)
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        if hub.offline:
            cached = try_to_load_from_cache(repository, name)
            if cached is None:
                raise NotDownloaded(source)
            return Path(cached) if isinstance(cached, str) else None
        with _exported(hub.secrets):
            return Path(hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError:
        # A cache that was filled for use without the hub holds all that the model has.
        if constants.HF_HUB_OFFLINE and isinstance(try_to_load_from_cache(repository, "config.json"), str):
            return None
        cause = "the hub cannot be reached or does not serve it"
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise Refusal(
            f"{source} is gated. Accept its licence at https://huggingface.co/{repository}, and log in with "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        cause = "there is no such model, or it is private and needs `hf auth login` or HF_TOKEN"
    except errors.HFValidationError:
        cause = "it is not a valid name"
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
    raise Refusal(
        f"{brief(source)} is not a path here, and cannot be fetched from the Hugging Face hub: {cause}. "
        "Check the name and your access, or give a local folder."
    )


def find_files(source: str, names: Sequence[str], hub: HubAccess) -> dict[str, Path]:
    """Return the paths of those named files that the source has. Offline, leave out any that is not downloaded."""
    found = {}
    for name in _not_known_to_lack(source, names, hub):
        with contextlib.suppress(NotDownloaded):
            if path := find_file(source, name, hub):
                found[name] = path
    return found


def find_first_file(source: str, names: Sequence[str], hub: HubAccess) -> Path | None:
    for name in _not_known_to_lack(source, names, hub):
        if path := find_file(source, name, hub):
            return path
    return None


def _not_known_to_lack(source: str, names: Sequence[str], hub: HubAccess) -> Sequence[str]:
    """Return the names that are worth asking the source for.

    Asking for a file that does not exist is an error on some mirrors of the hub, so this asks for the list of files.
    """
    if source.startswith("/"):
        return names
    from huggingface_hub import list_repo_files, try_to_load_from_cache

    if not hub.offline:
        # The cache may still have the files if the listing fails, as on a node without a network.
        with contextlib.suppress(Exception), _exported(hub.secrets):
            listed = list_repo_files(_repository(source))
            return [name for name in names if name in listed]
    cached = [name for name in names if isinstance(try_to_load_from_cache(_repository(source), name), str)]
    return cached or names


def _repository(source: str) -> str:
    return GPT2 if source == "gpt2" else source


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables during the block, since the library reads its token and proxies from there."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
