from pathlib import Path
from typing import Annotated

import typer

from sfumato.app.cli.common import Changes, Device, Photos, RecipeName, Validation


def train(
    recipe: RecipeName,
    data: Annotated[Path, typer.Option(help="A directory of paintings, or a cache.")],
    output: Annotated[Path, typer.Option("--out", "-o", help="The run directory. The result is its model/.")],
    minutes: Annotated[float | None, typer.Option(help="The total training time.")] = None,
    steps: Annotated[int | None, typer.Option(help="The total number of steps.")] = None,
    initial_model: Annotated[str | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    photos: Photos = None,
    validation: Validation = None,
    overrides: Changes = None,
    device: Device = None,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    from sfumato.device import configure_allocator
    from sfumato.training.recipes import load_recipe
    from sfumato.training.runs import train_model

    configure_allocator()
    model_directory = train_model(
        load_recipe(recipe, overrides or (), initial_model, output),
        data,
        output,
        photos=photos,
        validation=validation,
        steps=steps,
        minutes=minutes,
        initial_model=initial_model,
        device=device,
    )
    typer.echo(model_directory)
