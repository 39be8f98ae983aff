"""Typed configuration, from a recipe, a model's config.json or keyword arguments."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from sfumato.errors import SfumatoError

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
UnitFloat = Annotated[float, msgspec.Meta(ge=0, le=1)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Dpi = Annotated[float, msgspec.Meta(gt=1, lt=65536)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]  # the generator ignores higher bits

T = TypeVar("T")


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable group of settings that refuses unknown keys."""


def parse_config(values: Any, kind: type[T], origin: object) -> T:
    """Convert built-in `values` to the type `kind`, or raise a `SfumatoError` that starts with `origin`."""
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        message = f"{origin}: {error}".replace("`$.", "`")
        if unknown := re.search(r"unknown field `(.*?)`(?: - at `\$\.(.*)`)?$", str(error)):
            keys = unknown[2].split(".") if unknown[2] else []
            message += _suggest_name(unknown[1], _list_field_names(kind, values, keys))
        raise SfumatoError(message) from error


def validate_options(options: Mapping[str, Any], kind: type[Config]) -> dict[str, Any]:
    """Return the keyword arguments that are not None, each validated against its field of `kind`."""
    given = {}
    for name, value in options.items():
        if name not in kind.__struct_fields__:
            raise SfumatoError(f"unknown option `{name}`{_suggest_name(name, kind.__struct_fields__)}")
        if value is not None:
            given[name] = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy and torch scalars
            parse_config({name: given[name]}, kind, f"{name} cannot be {given[name]!r}")
    return given


def check_format_version(version: object, newest: int, origin: object, kind: str) -> None:
    """Refuse a stored `version` outside 1 to `newest`. Only a newer one is a reason to upgrade."""
    number = int(str(version)) if str(version).isdecimal() else -1
    if number > newest:
        raise SfumatoError(f"{origin} has {kind} format {number}, newer than {newest}: upgrade Sfumato")
    if number < 1:
        raise SfumatoError(f"{origin} is damaged: no release of Sfumato wrote {kind} format {version!r}")


def _list_field_names(kind: Any, values: Any, keys: list[str]) -> list[str]:
    """Return the names that are valid in the table at the path `keys` of `values`."""
    info = msgspec.inspect.type_info(kind)
    for member in getattr(info, "types", [info]):
        if isinstance(member, msgspec.inspect.StructType) and values.get(member.tag_field, member.tag) == member.tag:
            types = {field.encode_name: field.type for field in msgspec.structs.fields(member.cls)}
            if not keys:
                return list(types)
            if keys[0] in types:
                return _list_field_names(types[keys[0]], values[keys[0]], keys[1:])
    return []


def _suggest_name(unknown: str, valid_names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(unknown, list(valid_names), 1)
    return f": did you mean `{matches[0]}`?" if matches else ""
