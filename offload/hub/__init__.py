"""Models from the Hugging Face hub. One that is whole in the cache is used without any network."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from offload.hub.cache import cached_model, repo_cache
from runtime.families.settings import printable
from runtime.files.formats import CONFIG_NAME
from runtime.files.model_file import LocalFile

if TYPE_CHECKING:
    from offload.hub.remote import RemoteFile

log = logging.getLogger("offload")


def hub_entry(repo: str, tag: str | None) -> "LocalFile | RemoteFile":
    """A GGUF file or a config.json: in the cache, or else on the hub and read by ranges."""
    entry: LocalFile | RemoteFile | None = cached_model(repo, tag)
    if entry is None:
        from offload.hub.remote import remote_entry  # the hub's client is slow to import

        entry = remote_entry(repo, tag)
    if tag is None and entry.path.name != CONFIG_NAME:
        log.info(f"Using {printable(entry.path.name)}; choose another as in {repo}:Q8_0")
    return entry


def hub_path(repo: str, tag: str | None) -> Path:
    """The GGUF file or the folder on this machine, downloaded if need be."""
    entry = hub_entry(repo, tag)
    path = entry.path
    if not isinstance(entry, LocalFile):
        from offload.hub.download import download_model

        path = download_model(entry, repo_cache(repo))
    return path.parent if path.name == CONFIG_NAME else path
