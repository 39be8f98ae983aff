"""Tables 1 and 2 of Text-to-Classic: quality against width, for either stage of the cascade."""

from collections.abc import Sequence

from sfumato.errors import SfumatoError
from sfumato.evaluation.report import Report, Score
from sfumato.evaluation.text import PaintScorer, generate_images
from sfumato.experiments.sweep import Sweep, merge_scores
from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.pipelines.text_to_image import Options, Painter
from sfumato.training.recipes import load_recipe
from sfumato.training.tasks.cascade import CascadeRecipe

MAX_SHEET_COLUMNS = 8


def compare_widths(sweep: Sweep, widths: Sequence[int], scorer: PaintScorer, sampling_steps: int) -> Report:
    """Score a base on the captions of the reference paintings, or an upscaler on the downsampled paintings."""
    if not isinstance(load_recipe(sweep.recipe, sweep.overrides), CascadeRecipe):
        raise SfumatoError(f"{sweep.recipe} is not a stage of a cascade: give cascade-base or cascade-upscaler")
    options, scores, rows = Options(steps=sampling_steps), {}, {"real": scorer.images[:MAX_SHEET_COLUMNS]}
    for width, model in sweep.train_models("model.denoiser.width", widths).items():
        painter, name = Painter.from_pretrained(model, sweep.device), f"width {width}"
        if painter.model.upscaler:
            results, resolution = scorer.upscale_references(painter, options), 224
        else:
            results, resolution = generate_images(painter, scorer.captions, options), 64
        images = [result.image for result in results]
        millions = sum(parameter.numel() for parameter in painter.model.stages[0].network.parameters()) / 1e6
        scores[name] = {"parameters": Score(millions, "millions", f"{sweep.steps} training steps")}
        scores[name] |= scorer.score_distances(images, resolution)
        rows[name] = images[:MAX_SHEET_COLUMNS]
    return merge_scores(scores), build_labelled_rows(rows, 256)
