"""Downloads into the Hugging Face cache. An interrupted file resumes, as it does not in the hub's client."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import HTTPError
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from offload.hub.remote import RemoteFile, hub_errors
from probes.errors import ModelError
from runtime.files.formats import CONFIG_NAME, read_checkpoint
from runtime.files.gguf_header import shard_names
from runtime.files.safetensors_header import INDEX_NAME, weight_files
from runtime.text.folder_vocabulary import TEXT_FILES, TOKENIZER_NAME

log = logging.getLogger("offload")


def download_model(entry: RemoteFile, repo_cache: Path) -> Path:
    """Returns where `entry` now lies. What the headers show to be unusable is refused first."""
    read_checkpoint(entry)
    files, snapshot = _needed_files(entry), repo_cache / "snapshots" / entry.commit
    partials = repo_cache / "partial" / entry.commit
    with hub_errors(entry.repo):
        try:
            partials.mkdir(parents=True, exist_ok=True)
            with _take_turn(FileLock(partials / "lock"), entry.repo):
                _download(
                    [file for file in files if not (snapshot / file.name).is_file()], partials, snapshot
                )
        except OSError as error:
            if isinstance(error, HTTPError | ConnectionError):
                raise
            raise ModelError(
                f"cannot write to {repo_cache}: {error.strerror}; set HF_HOME to another folder"
            ) from None
    return snapshot / entry.name


def _take_turn(lock: FileLock, repo: str) -> AbstractContextManager[object]:
    """A second launch waits, and then finds the files there."""
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        log.info(f"Waiting for another launch that is downloading from {repo}...")
        return lock.acquire()


def _needed_files(entry: RemoteFile) -> list[RemoteFile]:
    if entry.name != CONFIG_NAME:
        names = shard_names(entry.path.name)
    elif entry.beside(TOKENIZER_NAME):
        # Weights last: a folder that has them all is taken to be whole.
        names = [CONFIG_NAME, INDEX_NAME, *TEXT_FILES, *(file.path.name for file in weight_files(entry))]
    else:
        raise ModelError(f"{entry.repo} has no {TOKENIZER_NAME}; use a GGUF version")
    return [file for name in names if (file := entry.beside(name))]


def _download(files: list[RemoteFile], partials: Path, snapshot: Path) -> None:
    if not files:
        return
    repo, total_bytes = files[0].repo, sum(file.size for file in files)
    held_bytes = sum(_size(partials / file.name) for file in files)
    if (needed := total_bytes - held_bytes) > (free := shutil.disk_usage(partials).free):
        raise ModelError(
            f"{repo} needs {needed / 1e9:.1f} GB, and {partials.parents[2]} has {free / 1e9:.1f} GB free; "
            "make room, or set HF_HOME to another disk"
        )
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task(f"Downloading {repo}", total=total_bytes, completed=held_bytes)
        for file in files:
            if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:  # served only by the hub's own protocol
                spelling = partials.parents[1].name.removeprefix("models--").replace("--", "/")
                hf_hub_download(spelling, file.name, revision=file.commit)
                progress.advance(task, file.size)
                continue
            _complete(file, partials / file.name, lambda count: progress.advance(task, count))
            (snapshot / file.name).parent.mkdir(parents=True, exist_ok=True)
            (partials / file.name).replace(snapshot / file.name)


def _complete(file: RemoteFile, partial: Path, advance: Callable[[int], None]) -> None:
    """Append what is missing. A broken connection is opened again as long as each brings more."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("a+b") as output:
        output.seek(0)
        digest = hashlib.file_digest(output, "sha256")
        while (start := output.tell()) < file.size:
            try:
                for chunk in file.stream(start, file.size):
                    digest.update(chunk)
                    advance(output.write(chunk))
            except (HTTPError, ConnectionError):
                if output.tell() == start:
                    raise
    if start != file.size or file.sha256 not in (None, digest.hexdigest()):
        partial.unlink()
        raise ModelError(f"{file.path} was damaged on its way here (wrong checksum); run again")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
