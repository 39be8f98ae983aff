"""Text-to-image scores against real paintings, for a whole model or for one stage of a cascade."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from sfumato.data.captions import CaptionConfig, get_caption, get_genre, read_captioned_images
from sfumato.data.crops import read_training_image
from sfumato.device import Runtime
from sfumato.errors import SfumatoError
from sfumato.evaluation.agreement import GenreClassifier, select_genres
from sfumato.evaluation.feature_extractors import Inception, resize_square
from sfumato.evaluation.metrics import compute_frechet_distance, compute_kernel_distance
from sfumato.evaluation.report import Report, Score
from sfumato.media.contact_sheet import build_contact_sheet, render_text_cell
from sfumato.pipelines.text_to_image import Options, Painter, PaintResult
from sfumato.storage.paint_model import PaintModel

CROP_SIZE = 256
MAX_SHEET_ROWS = 12
STAGES = ("whole", "base", "upscaler")

log = logging.getLogger(__name__)


class ReferencePainting(NamedTuple):
    image: Image.Image
    caption: str
    genre: str


def read_reference_paintings(
    data: Path, split: str, columns: Sequence[str] = (), count: int | None = None
) -> list[ReferencePainting]:
    """Return centre crops of the first `count` captioned paintings, or of all. Unreadable files are skipped."""
    config, paintings = CaptionConfig(tuple(columns)), list[ReferencePainting]()
    for path, record in read_captioned_images(data, split, config).items():
        if len(paintings) == count:
            break
        try:
            image = ImageOps.fit(read_training_image(path), (CROP_SIZE, CROP_SIZE), Image.Resampling.BICUBIC)
        except SfumatoError as error:
            log.warning("Skipped: %s", error)
            continue
        paintings.append(ReferencePainting(image, get_caption(record, config), get_genre(record)))
    if len(paintings) < 2:
        raise SfumatoError(f"scoring needs at least two captioned paintings, found {len(paintings)} in {data}")
    return paintings


class PaintScorer:
    """Scores any number of models against the same paintings. See `read_reference_paintings` for the arguments."""

    def __init__(
        self,
        data: Path,
        split: str = "test",
        columns: Sequence[str] = (),
        count: int | None = None,
        device: str | None = None,
        fid_weights: Path | None = None,
    ) -> None:
        self._paintings = read_reference_paintings(data, split, columns, count)
        self.images, self.captions = [x.image for x in self._paintings], [x.caption for x in self._paintings]
        self._runtime = Runtime.from_device(device)
        self._inception = Inception(self._runtime, fid_weights)
        self._get_reference_features = functools.cache(functools.partial(self._extract_features, self.images))

    def __call__(self, painter: Painter, stage: str = "whole", **options: Unpack[Options]) -> Report:
        """Return the scores, and the paper's figure 3: caption, painting, base image, output. Image i has seed i."""
        if stage not in STAGES:
            raise SfumatoError(f"stage must be one of {', '.join(STAGES)}, got {stage!r}")
        if stage == "upscaler":
            results = self.upscale_references(painter, options)
            bicubic = [resize_square(base, image.width) for image, base in results if base]
            scores = self.score_distances([result.image for result in results], 224)
            scores |= self.score_distances(bicubic, 224, ", bicubic")
        else:
            results, scores = self._score_generation(_extract_base(painter) if stage == "base" else painter, options)
        rows = [
            [render_text_cell(text, CROP_SIZE), reference, *([base] if base and base.size != image.size else []), image]
            for (reference, text, _), (image, base) in zip(self._paintings, results[:MAX_SHEET_ROWS], strict=False)
        ]
        return scores, build_contact_sheet(rows, CROP_SIZE)

    def score_distances(self, images: Sequence[Image.Image], resolution: int, suffix: str = "") -> dict[str, Score]:
        """Return FID and KID between `images` and the paintings, both resized to `resolution` px."""
        features = self._extract_features(images, resolution), self._get_reference_features(resolution)
        name, network = f"through {resolution} px{suffix}", self._inception.pooled_network_name
        samples = f"{len(images)} images, {len(self.images)} paintings"
        return {
            f"FID {name}": Score(compute_frechet_distance(*features), f"FID, {network}", samples),
            f"KID {name}": Score(1000 * compute_kernel_distance(*features), f"KID x 1000, {network}", samples),
        }

    def upscale_references(self, painter: Painter, options: Options) -> list[PaintResult]:
        """Downsample each painting and run the upscaler on it (Text-to-Classic, section 4.2)."""
        if not painter.model.upscaler:
            raise SfumatoError(f"{painter.name} has no upscaler")
        config, first_seed, results = painter.model.upscaler.config, painter.resolve_options(**options).seed, []
        for seed, (image, caption, _) in enumerate(tqdm(self._paintings, "Upscaling", disable=None), first_seed):
            base = resize_square(image, config.side // config.factor)
            results.append(PaintResult(painter.upscale(base, caption, **(options | Options(seed=seed))), base))
        return results

    def _score_generation(self, painter: Painter, options: Options) -> tuple[list[PaintResult], dict[str, Score]]:
        results = generate_images(painter, self.captions, options)
        images = [result.image for result in results]
        scores = self.score_distances(images, 64)
        if images[0].width > 64:
            scores |= self.score_distances(images, 224)
        if classifier := self._genre_classifier:
            scores |= classifier.score_agreement(lambda x: [image for image, _ in generate_images(painter, x, options)])
        return results, scores

    @functools.cached_property
    def _genre_classifier(self) -> GenreClassifier | None:
        if genres := select_genres([x.genre for x in self._paintings]):
            return GenreClassifier(genres, [(x.image, x.genre) for x in self._paintings], self._runtime)
        log.warning("No text agreement score: it needs a genre column with landscapes, portraits or still lifes")
        return None

    def _extract_features(self, images: Sequence[Image.Image], resolution: int) -> Tensor:
        return self._inception.extract_pooled_features(tqdm(images, "Scoring", disable=None), resolution)


def generate_images(painter: Painter, prompts: Sequence[str], options: Options) -> list[PaintResult]:
    """Return a result for each of `prompts`, with consecutive seeds."""
    first_seed = painter.resolve_options(**options).seed
    stream = painter.stream(prompts, range(first_seed, first_seed + len(prompts)), **options)
    return list(tqdm(stream, "Painting", len(prompts), disable=None))


def _extract_base(painter: Painter) -> Painter:
    if not painter.model.is_cascade:
        raise SfumatoError(f"{painter.name} has no base stage")
    return Painter(PaintModel(painter.model.first), painter.runtime, painter.name)
