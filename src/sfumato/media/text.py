"""Reads text files that users write: prompts, captions and tables."""

import unicodedata
from pathlib import Path

from sfumato.errors import SfumatoError

MAX_BYTES = 2**30


def read_text(path: Path) -> str:
    """Return the contents of a UTF-8 file, with or without a byte order mark, with line ends normalised."""
    message = f'{path} is not UTF-8 text: save it with the encoding UTF-8 (in Excel, as "CSV UTF-8")'
    if path.stat().st_size > MAX_BYTES:
        raise SfumatoError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SfumatoError(message) from error
    if "\0" in text:
        raise SfumatoError(message)
    return text


def strip_accents(text: str) -> str:
    return "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
