from pathlib import Path
from typing import Annotated

import typer

from sfumato.app.cli.common import Changes, Device, Photos, RecipeName, Validation


def prepare(
    recipe: RecipeName,
    data: Annotated[Path, typer.Option(help="A directory of paintings.")],
    output: Annotated[Path, typer.Option("--out", "-o", help="The cache directory.")],
    initial_model: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="The model to fine-tune.")
    ] = None,
    photos: Photos = None,
    validation: Validation = None,
    overrides: Changes = None,
    device: Device = None,
) -> None:
    """Cache the crops, latents and features that a recipe trains on. Run it again to resume or update."""
    from sfumato.device import configure_allocator
    from sfumato.training.recipes import load_recipe
    from sfumato.training.runs import prepare_cache

    configure_allocator()
    loaded = load_recipe(recipe, overrides or (), initial_model)
    datasets = prepare_cache(loaded, data, output, photos, device, validation)
    for role, dataset in datasets.items():
        typer.echo(f"{output}: {dataset.row_count:,} crops of {dataset.image_count:,} images ({role})")
