"""Migration of a cache from format 1 to format 2. Only index.json differs, so no shard is computed again."""

from typing import Any

RENAMED_CROP_KEYS = {
    "crop": "crop_size",
    "sides": "resolution_range",
    "enlarge": "max_upscale",
    "recolour": "color_jitter_probability",
    "count": "crop_count",
    "extra": "extra_crop_count",
    "top": "max_top_fraction",
}


def migrate_index(index: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of an index.json of format 1 in format 2."""
    for dataset in index["sets"].values():
        dataset["directory"] = dataset.pop("folder")
        dataset["crops"] = {RENAMED_CROP_KEYS[key]: value for key, value in dataset.pop("views").items()}
    return {"format": 2, "datasets": index["sets"]}


def to_format1_crop_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a `CropConfig` table as format 1 encoded it. Shard keys hash this encoding in both formats."""
    old_names = {new: old for old, new in RENAMED_CROP_KEYS.items()}
    return {old_names.get(key, key): value for key, value in config.items() if (key, value) != ("max_top_fraction", 1)}
