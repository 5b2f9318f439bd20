"""Files of a Hugging Face repository, by hub name or from a local folder."""

from pathlib import Path
from typing import NamedTuple

from launcher.problems import Refusal, brief

GPT2 = "openai-community/gpt2"


class NotDownloaded(Exception):
    """Raised in place of a download where no host may be contacted."""


class HubAccess(NamedTuple):
    # True where no host may be contacted, as in a dry run.
    offline: bool = False
    # In place of the one that the library finds for itself.
    token: str | None = None


ONLINE = HubAccess()
OFFLINE = HubAccess(offline=True)


def find_file(source: str, name: str, hub: HubAccess) -> Path | None:
    """The file's local path, or None if the source lacks it."""
    if source.startswith("/"):
        if not Path(source).exists():
            raise Refusal(f"{source} does not exist. Check the path.")
        return Path(source, name) if Path(source, name).is_file() else None
    repository = GPT2 if source == "gpt2" else source
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if hub.offline:
            cached = try_to_load_from_cache(repository, name)
            if cached is None:
                raise NotDownloaded(source)
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, name, token=hub.token))
    except errors.LocalEntryNotFoundError:
        cause = "the hub cannot be reached or does not serve it"
    except errors.EntryNotFoundError:
        return None
    except errors.HFValidationError:
        cause = "it is not a valid name"
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
    raise Refusal(
        f"{brief(source)} is not a path here, and cannot be fetched from the Hugging Face hub: {cause}. "
        "Check the name and your access, or give a local folder."
    )
