"""Asking the Hugging Face hub whether it will serve something, in bounded time."""

import re
from pathlib import Path

from rlkit.core.errors import ConfigError

TIMEOUT = 5  # seconds; the hub client's own retries take minutes to give up


class Unavailable(ConfigError):
    """The hub, a server or the hardware is not there. A dry run notes it and goes on."""


def is_hub_name(name: str) -> bool:
    """Whether it reads as `owner/name`, and as nothing on disk."""
    path = Path(name)
    is_file = path.suffix.lower() in (".jsonl", ".json", ".parquet", ".csv", ".tsv", ".xlsx", ".gz")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name, re.ASCII)) and not is_file and not path.exists()


def hub_problem(name: str, file: str, kind: str) -> str | None:
    """Why the hub does not serve this file of a model or data set, or None if it does."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and it is not in the cache"
    try:
        url = hf_hub_url(name, file, repo_type=kind)
        status = get_session().head(url, headers=build_hf_headers(), timeout=TIMEOUT).status_code
    except Exception as error:  # the HTTP client, and so its exceptions, differ between versions of the hub's library
        return f"the hub is out of reach ({type(error).__name__})"
    return None if status < 400 else f"the hub answers {status} (a wrong name, no access, or no such folder here)"
