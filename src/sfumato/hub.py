"""Files from the Hugging Face hub. huggingface_hub does the transfers, the retries and the caching."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from sfumato.errors import MissingFileError, SfumatoError

HTTP_ADVICE = {
    401: "the repository does not exist, or is private: check the id, or run `hf auth login`",
    403: "access is denied: accept the repository's conditions, and check the token",
    404: "there is no such repository, revision or file",
    429: "the hub is limiting requests: try again later, or run `hf auth login`",
}

log = logging.getLogger(__name__)
_local_files_only = ContextVar("local_files_only", default=False)


@contextmanager
def restrict_to_cache(local_files_only: bool) -> Iterator[None]:
    """If `local_files_only`, make a cache miss within the block an error instead of a download."""
    token = _local_files_only.set(local_files_only or _local_files_only.get())
    try:
        yield
    finally:
        _local_files_only.reset(token)


def download_file(repository: str, filename: str, description: str | None = None, revision: str | None = None) -> Path:
    """Return the path of a file in the hub cache. Its parent directory is named after the commit.

    Args:
        description: names the file in errors, and in the notice that precedes a download.
        revision: a branch, a tag or a commit. None is the commit of the repository's cached config.json, so that
            its files belong together and a cached file needs no network; or else the head of `main`.

    Raises:
        MissingFileError: the repository has no such file.
        SfumatoError: the download failed, or the cached file is damaged.
    """
    import huggingface_hub as hub

    subject = f"cannot download {description or filename} from {repository}"
    try:
        pinned = hub.try_to_load_from_cache(repository, "config.json")
        commit = revision or (Path(pinned).parent.name if isinstance(pinned, str) else None)
        path = hub.try_to_load_from_cache(repository, filename, revision=commit)
        if path is hub._CACHED_NO_EXIST and commit and not revision:
            raise hub.errors.EntryNotFoundError(f"it has no {filename}")
        if revision or not isinstance(path, str):
            if description and not isinstance(path, str) and not _is_offline():
                log.warning("Downloading %s once, from %s", description, repository)
            path = hub.hf_hub_download(repository, filename, revision=commit, local_files_only=_is_offline())
    except Exception as error:  # the transport errors of huggingface_hub have no common base class
        is_missing = isinstance(error, hub.errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError)
        raise (MissingFileError if is_missing else SfumatoError)(f"{subject}: {_describe_error(error)}") from error
    _check_cached_file(Path(path))
    return Path(path)


def load_transformers_model(model_class: Any, source: str, description: str) -> Any:
    """Return a frozen `model_class` of transformers from a directory or the hub cache, or else download it."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        try:
            network, info = model_class.from_pretrained(source, local_files_only=True, output_loading_info=True)
        except OSError:
            if _is_offline():
                raise
            log.warning("Downloading %s once, from %s", description, source)
            network, info = model_class.from_pretrained(source, output_loading_info=True)
    except SafetensorError as error:
        raise SfumatoError(
            f"{description} is damaged: run `hf cache rm model/{source}` to download it again"
        ) from error
    except OSError as error:
        raise SfumatoError(f"cannot load {description} from {source}: {_describe_error(error)}") from error
    if info["missing_keys"]:
        raise SfumatoError(f"{source} is not {description}: it lacks {min(info['missing_keys'])}")
    return network.float().requires_grad_(False).eval()


def _is_offline() -> bool:
    from huggingface_hub import constants

    return _local_files_only.get() or constants.HF_HUB_OFFLINE


def _describe_error(error: BaseException) -> str:
    """Return the HTTP status with its remedy, or else the first line of the root cause."""
    if isinstance(error, OSError) and not error.errno and _is_offline():
        return "it is not cached, and downloads are disabled: run `sfumato download` on a connected machine"
    while not (status := getattr(getattr(error, "response", None), "status_code", None)) and error.__cause__:
        error = error.__cause__
    if status:
        return f"HTTP {status}: {HTTP_ADVICE.get(status, 'the hub is unavailable: try again later')}"
    return str(error).partition("\n")[0] or type(error).__name__


def _check_cached_file(path: Path) -> None:
    """Parse a JSON file or a safetensors header, which fails if the file is truncated."""
    try:
        if path.suffix == ".json":
            msgspec.json.decode(path.read_bytes(), type=msgspec.Raw)
        elif path.suffix == ".safetensors":
            safe_open(path, "np")
    except (msgspec.DecodeError, SafetensorError) as error:
        raise SfumatoError(
            f"the cached {path.name} is damaged: delete {path.resolve()} to download it again"
        ) from error
