"""Training one recipe with several values of a setting, and merging the scores of several systems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sfumato.data.prepare import is_cache
from sfumato.errors import SfumatoError
from sfumato.evaluation.report import Score
from sfumato.training import runs
from sfumato.training.recipes import load_recipe


@dataclass(frozen=True)
class Sweep:
    """Runs that see the same samples with the same noise, and differ in one value."""

    recipe: str
    overrides: Sequence[str]
    data: Path
    output_directory: Path
    steps: int
    photos: Path | None = None
    device: str | None = None

    def train_models(self, key: str, values: Sequence[int]) -> dict[int, Path]:
        """Return the model directory for each of the `values` of `key`. An existing run is resumed."""
        if len(set(values)) < 2:
            raise SfumatoError("a comparison needs at least two different widths")
        recipes = {value: load_recipe(self.recipe, [*self.overrides, f"{key}={value}"]) for value in values}
        data, first = self.data, recipes[values[0]]
        if first.train.cache and not is_cache(data):
            data = self.output_directory / "cache"
            runs.prepare_cache(first, self.data, data, self.photos, self.device)
        return {
            value: runs.train_model(
                recipe,
                data,
                self.output_directory / f"width-{value}",
                photos=self.photos,
                steps=self.steps,
                device=self.device,
            )
            for value, recipe in recipes.items()
        }


def merge_scores(scores: Mapping[str, Mapping[str, Score]]) -> dict[str, Score]:
    """Flatten the scores of each system into one table, grouped by score name."""
    names = dict.fromkeys(name for table in scores.values() for name in table)
    return {f"{name}: {system}": table[name] for name in names for system, table in scores.items() if name in table}
