"""Migration of a style model's config.json from format 1 to format 2."""

from typing import Any

RENAMED_STYLE_KEYS = {"style_stages": "vgg_stages", "style_side": "style_resolution", "sides": "resolution_range"}
DISABLED_FILTERS = {"start": 1.0, "palette": 0.0, "edges": 0.0, "grain": 0.0}  # keys of `defaults` in format 1


def needs_format1_code(model: dict[str, Any]) -> bool:
    """Return whether the `model` table describes a retired denoiser, or enables a retired filter."""
    style = model.get("style", {})
    uses_filter = any(style.get("defaults", {}).get(key, value) != value for key, value in DISABLED_FILTERS.items())
    return uses_filter or style.get("denoiser", {}).get("kind") == "local"


def migrate_style_config(style: dict[str, Any]) -> dict[str, Any]:
    """Return a `StyleConfig` table with the keys of format 2. A table of format 2 is unchanged."""
    defaults = {
        key: value for key, value in style.get("defaults", {}).items() if DISABLED_FILTERS.get(key, key) != value
    }
    return {RENAMED_STYLE_KEYS.get(key, key): value for key, value in style.items()} | {"defaults": defaults}


def migrate_style_model(model: dict[str, Any]) -> dict[str, Any]:
    return model | {"style": migrate_style_config(model.get("style", {}))}
