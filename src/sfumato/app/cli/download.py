from typing import Annotated

import typer

MODELS_HELP = "Bundled names, model directories or hub ids."


def download(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help=MODELS_HELP, show_default="the bundled models")
    ] = None,
) -> None:
    """Fetch every file that these models need offline into the hub cache, and print the cache's path."""
    from huggingface_hub import constants

    from sfumato.pipelines.prefetch import prefetch_model
    from sfumato.storage.model_directory import list_bundled_models

    for model in models or list_bundled_models():
        prefetch_model(model)
    typer.echo(constants.HF_HUB_CACHE)
