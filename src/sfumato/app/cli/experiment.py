"""`sfumato experiment`."""

from pathlib import Path
from typing import Annotated

import typer

from sfumato.app.cli import common
from sfumato.app.cli.evaluate import Contents, FidWeights, OutputDirectory, Reference, Split, Styles, run_evaluation
from sfumato.errors import SfumatoError

app = typer.Typer(help="Repeat an experiment of the papers.")
Data = Annotated[Path, typer.Option(help="The paintings to train on, or a cache.")]
HeldOut = Annotated[Path, typer.Option(help="Captioned paintings that no model here was trained on.")]
TrainingSteps = Annotated[int, typer.Option(min=1, help="Training steps in each run.")]
Size = Annotated[int, typer.Option(help="Paint at this side, in pixels.")]


@app.command("refiner")
def run_refiner_experiment(
    data: Data,
    contents: Contents,
    styles: Styles,
    reference: Reference,
    output_directory: OutputDirectory,
    recipe: Annotated[str, typer.Option(help="A recipe with ArtFusion's network.")] = "artfusion-small",
    widths: Annotated[
        list[int] | None, typer.Option("--width", help="One for each run.", show_default="1 to 4")
    ] = None,
    steps: TrainingSteps = 500,
    photos: common.Photos = None,
    overrides: common.Changes = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """ArtFusion 5.5: train with each width of the content refiner, and score the models."""
    from sfumato.evaluation.style import StyleScorer
    from sfumato.experiments import artfusion
    from sfumato.experiments.sweep import Sweep

    sweep = Sweep(recipe, overrides or (), data, output_directory, steps, photos, device)
    run_evaluation(
        lambda: artfusion.compare_refiner_widths(
            sweep, widths or [1, 2, 3, 4], StyleScorer(contents, styles, reference, device)
        ),
        output_directory,
        overwrite,
    )


@app.command("steps")
def run_steps_experiment(
    contents: Contents,
    styles: Styles,
    reference: Reference,
    output_directory: OutputDirectory,
    model: common.Model = "style",
    step_counts: Annotated[
        list[int] | None, typer.Option("--steps", help="One for each column.", show_default="1, 2, 4, 10, 50")
    ] = None,
    size: Size = 512,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """ArtFusion C.1: scores against the number of sampling steps."""
    from sfumato.evaluation.style import StyleScorer
    from sfumato.experiments import artfusion
    from sfumato.pipelines.stylizer import Stylizer

    stylizer = Stylizer.from_pretrained(model, device)
    run_evaluation(
        lambda: artfusion.compare_step_counts(
            stylizer, step_counts or [1, 2, 4, 10, 50], StyleScorer(contents, styles, reference, device), size
        ),
        output_directory,
        overwrite,
    )


@app.command("rounds")
def run_rounds_experiment(
    styles: Styles,
    output_directory: OutputDirectory,
    model: common.Model = "style",
    size: Size = 512,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """ArtFusion 5.3: paint noise, and paint the result again, twenty times."""
    from sfumato.experiments import artfusion
    from sfumato.pipelines.stylizer import Stylizer

    run_evaluation(
        lambda: artfusion.iterate_from_noise(Stylizer.from_pretrained(model, device), styles, size),
        output_directory,
        overwrite,
    )


@app.command("style-loss")
def run_style_loss_experiment(
    contents: Contents,
    styles: Styles,
    reference: Reference,
    output_directory: OutputDirectory,
    peers: Annotated[list[Path] | None, typer.Option("--peer", help="A directory of another tool's outputs.")] = None,
    model: common.Model = "style",
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """ArtFusion 5.2 and 5.4: the VGG mean/variance loss beside the images, for a model and its peers."""
    from sfumato.evaluation.style import StyleScorer, build_directory_system, build_model_system
    from sfumato.experiments import artfusion
    from sfumato.pipelines.stylizer import Stylizer

    systems = {"Sfumato": build_model_system(Stylizer.from_pretrained(model, device))}
    for directory in peers or ():
        if (name := directory.resolve().name) in systems:
            raise SfumatoError(f"a peer is named after its directory, and {name!r} is a duplicate: rename {directory}")
        systems[name] = build_directory_system(directory, contents, styles)
    run_evaluation(
        lambda: artfusion.compare_style_losses(systems, StyleScorer(contents, styles, reference, device)),
        output_directory,
        overwrite,
    )


@app.command("faces")
def run_faces_experiment(
    held_out: HeldOut,
    output_directory: OutputDirectory,
    model: common.Model = "style",
    split: Split = "test",
    count: Annotated[
        int, typer.Option("-n", min=1, help="Portraits to take styles from, and as many landscapes.")
    ] = 24,
    size: Size = 512,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """ArtFusion D: look for faces in style-only samples of portraits."""
    from sfumato.evaluation.text import read_reference_paintings
    from sfumato.experiments import artfusion
    from sfumato.pipelines.stylizer import Stylizer

    stylizer = Stylizer.from_pretrained(model, device)
    run_evaluation(
        lambda: artfusion.detect_portrait_leakage(stylizer, read_reference_paintings(held_out, split), count, size),
        output_directory,
        overwrite,
    )


@app.command("widths")
def run_widths_experiment(
    recipe: Annotated[str, typer.Argument(help="A cascade's stage, such as cascade-base or cascade-upscaler.")],
    data: Data,
    held_out: HeldOut,
    output_directory: OutputDirectory,
    widths: Annotated[
        list[int] | None, typer.Option("--width", help="One for each run.", show_default="16, 24, 32")
    ] = None,
    steps: TrainingSteps = 700,
    split: Split = "test",
    count: Annotated[int, typer.Option("-n", min=2, help="Images to score.")] = 256,
    sampling_steps: Annotated[int, typer.Option(min=1, max=1000, help="Denoising steps for each image.")] = 10,
    overrides: common.Changes = None,
    fid_weights: FidWeights = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Text-to-Classic, tables 1 and 2: train a stage at each width, and give its FID and KID."""
    from sfumato.evaluation.text import PaintScorer
    from sfumato.experiments import text_to_classic
    from sfumato.experiments.sweep import Sweep

    sweep = Sweep(recipe, overrides or (), data, output_directory, steps, device=device)
    scorer = PaintScorer(held_out, split, count=count, device=device, fid_weights=fid_weights)
    run_evaluation(
        lambda: text_to_classic.compare_widths(sweep, widths or [16, 24, 32], scorer, sampling_steps),
        output_directory,
        overwrite,
    )
