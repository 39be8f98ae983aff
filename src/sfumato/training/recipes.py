"""Loading a recipe from TOML, with the overrides of `--set`."""

import difflib
import functools
import operator
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sfumato.config import parse_config
from sfumato.errors import SfumatoError
from sfumato.training.config import Recipe, flatten_table, unflatten_table
from sfumato.training.format1.selection import select_recipe
from sfumato.training.migrations import RENAMED_KEYS, migrate_keys, migrate_recipe
from sfumato.training.tasks import load_task_table

BUNDLED = Path(__file__).parents[1] / "assets" / "recipes"


def load_recipe(
    source: str, overrides: Sequence[str] = (), initial_model: str | None = None, run_directory: Path | None = None
) -> Recipe:
    """Load a TOML file or a bundled recipe, and apply `overrides` such as `train.batch_size=32`.

    `initial_model`, or the checkpoint in `run_directory`, selects the format-1 version of `style` and `paint`.
    """
    path = (
        Path(source)
        if Path(source).is_file()
        else BUNDLED / f"{select_recipe(source, initial_model, run_directory)}.toml"
    )
    if not path.is_file():
        names = ", ".join(sorted(path.stem for path in BUNDLED.glob("*.toml")))
        raise SfumatoError(f"no recipe {source!r}: give a TOML file or one of: {names}")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SfumatoError(f"{path} is not UTF-8 TOML: {error}") from error
    table = migrate_recipe(table, path)
    recipe_type: Any = functools.reduce(operator.or_, load_task_table(table.get("task")))
    flat = flatten_table(msgspec.to_builtins(parse_config(table, recipe_type, path)))
    for override in overrides:
        flat |= _parse_override(override, flat)
    recipe: Recipe = parse_config(unflatten_table(migrate_keys(flat)), recipe_type, "--set")
    return recipe


def _parse_override(override: str, flat: dict[str, Any]) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise SfumatoError(f"--set takes KEY=VALUE, got {override!r}")
    if key not in flat and (key := RENAMED_KEYS.get(key, key)) not in flat:
        nearest = difflib.get_close_matches(key, flat, 1, cutoff=0)[0]
        raise SfumatoError(f"the recipe has no key {key!r}: did you mean {nearest!r}?")
    try:
        return {key: text if isinstance(flat[key], str) else tomllib.loads(f"value = {text}")["value"]}
    except tomllib.TOMLDecodeError as error:
        raise SfumatoError(f"--set {key}: {text!r} is not a number, true, false or a [list]") from error
