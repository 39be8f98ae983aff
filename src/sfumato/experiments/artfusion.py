"""ArtFusion's experiments. Each function names its section of the paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from sfumato.errors import SfumatoError
from sfumato.evaluation.agreement import MIN_EXAMPLES, GenreClassifier
from sfumato.evaluation.report import Report, Score
from sfumato.evaluation.style import (
    CROP_SIZE,
    THUMBNAIL_SIZE,
    OutputScorer,
    ScoredOutput,
    StyleScorer,
    System,
    average_scores,
    build_model_system,
    read_center_crop,
)
from sfumato.evaluation.text import ReferencePainting
from sfumato.experiments.sweep import Sweep, merge_scores
from sfumato.media.contact_sheet import build_contact_sheet, build_labelled_rows
from sfumato.media.discovery import find_images
from sfumato.pipelines.stylizer import Stylizer

MAX_SHEET_SAMPLES = 8
SCORED_ROUNDS = (1, 2, 5, 10, 20)
TILES_PER_SIDE = 8


def compare_refiner_widths(sweep: Sweep, widths: Sequence[int], scorer: StyleScorer) -> Report:
    """5.5: a narrow refiner should lose content, and a wide one should leak the photo's style."""
    outputs = {}
    for width, model in sweep.train_models("model.denoiser.refined", widths).items():
        stylizer = Stylizer.from_pretrained(model, sweep.device)
        system = build_model_system(stylizer, size=stylizer.model.config.resolution_range[0])
        outputs[f"width {width}"] = scorer.score_outputs(system)
    return _build_comparison(scorer, outputs)


def compare_step_counts(stylizer: Stylizer, step_counts: Sequence[int], scorer: StyleScorer, size: int) -> Report:
    """C.1: the scores at each step count, and the outputs' difference from those at the highest count."""
    systems = {f"{count} steps": build_model_system(stylizer, steps=count, size=size) for count in sorted(step_counts)}
    outputs = {name: scorer.score_outputs(system) for name, system in systems.items()}
    *lower, highest = outputs
    differences = {name: {f"change to {highest}": _score_difference(outputs[name], outputs[highest])} for name in lower}
    scores, sheet = _build_comparison(scorer, outputs)
    return scores | merge_scores(differences), sheet


def iterate_from_noise(stylizer: Stylizer, styles: Path, size: int = CROP_SIZE) -> Report:
    """5.3: stylize noise, and then each output again, for 20 rounds. The content score is against the painting."""
    paths, scorer, rows = find_images(styles), OutputScorer(stylizer.runtime), []
    outputs: dict[int, list[ScoredOutput]] = {number: [] for number in SCORED_ROUNDS}
    for index, path in enumerate(tqdm(paths, "Painting", disable=None)):
        image = Image.fromarray(np.random.default_rng(index).integers(0, 256, (CROP_SIZE, CROP_SIZE, 3), np.uint8))
        painting = read_center_crop(path)
        style = stylizer.encode_style(painting)
        features = scorer.lpips.extract_features(painting), scorer.extract_style_features(painting)
        for number in range(1, SCORED_ROUNDS[-1] + 1):
            image = stylizer(image, style, size=size, seed=index * SCORED_ROUNDS[-1] + number)
            if number in outputs:
                outputs[number].append(scorer(image, *features))
        rows.append([painting, *(column[-1].thumbnail for column in outputs.values())])
    scores = {f"round {number}": average_scores(column) for number, column in outputs.items()}
    return merge_scores(scores), build_contact_sheet(rows[:MAX_SHEET_SAMPLES], THUMBNAIL_SIZE, ["painting", *scores])


def compare_style_losses(systems: Mapping[str, System], scorer: StyleScorer) -> Report:
    """5.2 and 5.4: the mean/variance loss of each system, with the photo and the shuffled painting as baselines."""
    baselines = {
        "the photo": lambda photo, _: read_center_crop(photo),
        "shuffled painting": lambda _, painting: shuffle_tiles(read_center_crop(painting)),
    }
    if duplicates := systems.keys() & baselines.keys():
        raise SfumatoError(f"{duplicates.pop()!r} is the name of a baseline: choose another")
    return _build_comparison(scorer, {name: scorer.score_outputs(x) for name, x in {**systems, **baselines}.items()})


def detect_portrait_leakage(
    stylizer: Stylizer, paintings: Sequence[ReferencePainting], count: int, size: int = CROP_SIZE
) -> Report:
    """D: how many style-only samples, of `count` portraits and `count` landscapes, are classified as portraits."""
    by_genre = {genre: [x.image for x in paintings if x.genre == genre] for genre in ("portrait", "landscape")}
    if min(map(len, by_genre.values())) < count + MIN_EXAMPLES:
        raise SfumatoError(f"this needs {count + MIN_EXAMPLES} paintings each of the genres portrait and landscape")
    examples = [(image, genre) for genre, images in by_genre.items() for image in images[count:]]
    classifier, rows = GenreClassifier(list(by_genre), examples, stylizer.runtime), {}
    for genre, images in by_genre.items():
        rows[f"{genre}s"] = images[:count]
        rows[f"samples of {genre}s"] = [
            stylizer.preview(image, size=size, seed=seed)
            for seed, image in enumerate(tqdm(images[:count], "Painting", disable=None))
        ]
    scores = {
        name: {"taken for portraits": classifier.score_genre_percentage(x, "portrait")} for name, x in rows.items()
    }
    sheet = build_labelled_rows({name: row[:MAX_SHEET_SAMPLES] for name, row in rows.items()}, THUMBNAIL_SIZE)
    return merge_scores(scores), sheet


def shuffle_tiles(image: Image.Image) -> Image.Image:
    """Return a square RGB image with its 8 x 8 tiles permuted."""
    count, size = TILES_PER_SIDE, image.width // TILES_PER_SIDE
    tiles = np.asarray(image).reshape(count, size, count, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3)
    shuffled = np.random.default_rng(0).permutation(tiles).reshape(count, count, size, size, 3).swapaxes(1, 2)
    return Image.fromarray(shuffled.reshape(image.height, image.width, 3))


def _build_comparison(scorer: StyleScorer, outputs: Mapping[str, Sequence[ScoredOutput]]) -> Report:
    """The sheet has a column per system and a row per painting, and cycles through the photos."""
    rows, labels = [], []
    for row_index, painting in enumerate(scorer.paintings[:MAX_SHEET_SAMPLES]):
        photo_index = row_index % len(scorer.photos)
        row = {name: column[photo_index * len(scorer.paintings) + row_index] for name, column in outputs.items()}
        inputs = map(read_center_crop, (scorer.photos[photo_index], painting))
        rows.append([*inputs, *(output.thumbnail for output in row.values())])
        labels += ["", "", *(f"{name}\nmean/variance {output.moment_distance:.1f}" for name, output in row.items())]
    scores = {name: scorer.aggregate_scores(column) for name, column in outputs.items()}
    return merge_scores(scores), build_contact_sheet(rows, THUMBNAIL_SIZE, labels)


def _score_difference(first: Sequence[ScoredOutput], second: Sequence[ScoredOutput]) -> Score:
    x, y = (np.array([output.thumbnail for output in outputs], np.int16) for outputs in (first, second))
    return Score(float(np.abs(x - y).mean()), f"levels of 255, at {THUMBNAIL_SIZE} px", f"{len(first)} pairs")
