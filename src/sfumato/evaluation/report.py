"""The output of an evaluation: `scores.json` and `sheet.jpg`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from sfumato.media.atomic_write import check_writable_path, write_bytes
from sfumato.media.writing import write_image


class Score(NamedTuple):
    """An entry of scores.json."""

    value: float
    measure: str  # the metric and its network
    samples: str  # the sample counts


Report = tuple[dict[str, Score], Image.Image]  # the scores by name, and a contact sheet


def write_report(evaluate: Callable[[], Report], output_directory: Path, overwrite: bool) -> dict[str, Score]:
    """Call `evaluate` and write its report. The paths are checked first, since `evaluate` may take hours."""
    scores_path, sheet_path = output_directory / "scores.json", output_directory / "sheet.jpg"
    for path in (scores_path, sheet_path):
        check_writable_path(path, overwrite)
    scores, sheet = evaluate()
    write_image(sheet, sheet_path, overwrite)
    text = json.dumps({name: score._asdict() for name, score in scores.items()}, indent=2)
    write_bytes(scores_path, text.encode() + b"\n", overwrite)
    return scores
