"""Style transfer scores, over every pair of a set of photos and a set of paintings."""

import functools
import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from sfumato.device import Runtime
from sfumato.encoders import vgg
from sfumato.errors import SfumatoError
from sfumato.evaluation import metrics
from sfumato.evaluation.feature_extractors import INCEPTION, POOLED_RESOLUTION, Inception, Lpips, resize_square
from sfumato.evaluation.report import Report, Score
from sfumato.media.contact_sheet import build_contact_sheet
from sfumato.media.discovery import find_images
from sfumato.media.reading import read_opaque_image
from sfumato.pipelines.options import Options
from sfumato.pipelines.stylizer import Stylizer

CROP_SIZE = 512
CELL_SIZE = 192
THUMBNAIL_SIZE = 256
MAX_SHEET_SIDE = 30  # in cells
MAX_PROBE_SAMPLES = 600  # of each class

System = Callable[[Path, Path], Image.Image]  # returns the output for a photo and a painting


def read_center_crop(path: Path) -> Image.Image:
    return ImageOps.fit(read_opaque_image(path), (CROP_SIZE, CROP_SIZE), Image.Resampling.BICUBIC)


def build_model_system(stylizer: Stylizer, **options: Unpack[Options]) -> System:
    """Return a system that increments the seed for each pair, since shared noise would correlate the outputs."""
    seeds = itertools.count(stylizer.check(**options).seed)
    read_photo = functools.lru_cache(1)(read_center_crop)  # the photo is the outer loop
    encode_style = functools.cache(lambda path: stylizer.encode_style(read_center_crop(path)))
    return lambda photo, painting: stylizer(
        read_photo(photo), encode_style(painting), **(options | Options(seed=next(seeds)))
    )


def build_directory_system(directory: Path, contents: Path, styles: Path) -> System:
    """Return a system that reads another tool's outputs, named PHOTO_PAINTING or PHOTO_word_PAINTING."""
    files, outputs = find_images(directory), {}
    for photo, painting in itertools.product(find_images(contents), find_images(styles)):
        for separator in (r"[-_. ]+", r"[-_. ]+[a-z]+[-_. ]+"):
            pattern = re.compile(re.escape(photo.stem) + separator + re.escape(painting.stem))
            if matches := [file for file in files if pattern.fullmatch(file.stem)]:
                break
        if len(matches) != 1:
            raise SfumatoError(f"expected one {photo.stem}_{painting.stem} image in {directory}, found {len(matches)}")
        outputs[photo, painting] = matches[0]
    return lambda photo, painting: read_center_crop(outputs[photo, painting])


class StyleFeatures(NamedTuple):
    vgg_moments: list[Tensor]
    inception_features: Tensor  # [positions, 192]


class ScoredOutput(NamedTuple):
    thumbnail: Image.Image
    inception_input: Image.Image  # kept, so that pooled features are extracted in batches
    content_distance: float
    style_distance: float
    moment_distance: float


class OutputScorer:
    """Computes the scores that are defined for a single output."""

    def __init__(self, runtime: Runtime, fid_weights: Path | None = None) -> None:
        self.inception, self.lpips = Inception(runtime, fid_weights), Lpips(runtime)

    def extract_style_features(self, painting: Image.Image) -> StyleFeatures:
        moments = metrics.compute_moments(self.lpips.extract_features(painting))
        return StyleFeatures(moments, self.inception.extract_local_features(painting))

    def __call__(self, output: Image.Image, photo_features: list[Tensor], style: StyleFeatures) -> ScoredOutput:
        """`photo_features` come from `self.lpips`."""
        features = self.lpips.extract_features(output)
        return ScoredOutput(
            output.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.LANCZOS),
            resize_square(output, POOLED_RESOLUTION),
            self.lpips.compute_distance(photo_features, features),
            metrics.compute_frechet_distance(style.inception_features, self.inception.extract_local_features(output)),
            metrics.compute_moment_distance(style.vgg_moments, metrics.compute_moments(features)),
        )


def average_scores(outputs: Sequence[ScoredOutput]) -> dict[str, Score]:
    distances = {
        "content": ([x.content_distance for x in outputs], "LPIPS, VGG-16 v0.1"),
        "style": ([x.style_distance for x in outputs], f"SIFID, {INCEPTION}"),
        "mean/variance": ([x.moment_distance for x in outputs], f"AdaIN's loss, {vgg.REPOSITORY}"),
    }
    return {name: Score(statistics.mean(x), measure, f"{len(x)} pairs") for name, (x, measure) in distances.items()}


class StyleScorer:
    """Scores any number of systems on the same pairs.

    Args:
        contents, styles: directories of photos and of paintings. Each photo is paired with each painting.
        reference: a directory of paintings, for the realism score.
        probe_photos: a directory of photos. It adds the painted fraction, whose probe is fitted to equally many of
            these and of `reference`: the first 600 by file name, at most.
    """

    def __init__(
        self,
        contents: Path,
        styles: Path,
        reference: Path,
        device: str | None = None,
        fid_weights: Path | None = None,
        probe_photos: Path | None = None,
    ) -> None:
        self.photos, self.paintings, reference_paths = map(find_images, (contents, styles, reference))
        if len(self.photos) * len(self.paintings) < 2 or len(reference_paths) < 2:
            raise SfumatoError("realism needs at least two pairs and two reference paintings")
        probe_paths = find_images(probe_photos)[: min(MAX_PROBE_SAMPLES, len(reference_paths))] if probe_photos else []
        self._scorer = OutputScorer(Runtime.from_device(device), fid_weights)
        self._styles = {path: self._scorer.extract_style_features(read_center_crop(path)) for path in self.paintings}
        self._reference = self._read_pooled_features(reference_paths, "Reference")
        self._probe, self._probe_sample_count = None, len(probe_paths)
        if probe_paths:
            photo_features = self._read_pooled_features(probe_paths, "Probe")
            self._probe = metrics.fit_painting_probe(self._reference[: len(probe_paths)], photo_features)

    def __call__(self, system: System) -> Report:
        """Return the scores, and a sheet with a row per painting."""
        outputs, painting_count = self.score_outputs(system), len(self.paintings)
        rows: list[list[Image.Image | None]] = [[None, *map(read_center_crop, self.photos[:MAX_SHEET_SIDE])]]
        for index, painting in enumerate(self.paintings[:MAX_SHEET_SIDE]):
            thumbnails = [output.thumbnail for output in outputs[index::painting_count]]
            rows.append([read_center_crop(painting), *thumbnails[:MAX_SHEET_SIDE]])
        return self.aggregate_scores(outputs), build_contact_sheet(rows, CELL_SIZE)

    def score_outputs(self, system: System) -> list[ScoredOutput]:
        """Return an output for each pair, ordered by photo and then by painting."""
        outputs = []
        for photo in tqdm(self.photos, "Scoring", unit=" photos", disable=None):
            features = self._scorer.lpips.extract_features(read_center_crop(photo))
            outputs += [self._scorer(system(photo, path), features, style) for path, style in self._styles.items()]
        return outputs

    def aggregate_scores(self, outputs: Sequence[ScoredOutput]) -> dict[str, Score]:
        """Return the scores of a set of outputs. Lower is better, except for the painted fraction."""
        inception, means, samples = self._scorer.inception, average_scores(outputs), f"{len(outputs)} pairs"
        features = inception.extract_pooled_features(output.inception_input for output in outputs)
        scores = {"content": means.pop("content"), "style": means.pop("style")}
        scores["realism"] = Score(
            1000 * metrics.compute_kernel_distance(features, self._reference),
            f"KID x 1000, {inception.pooled_network_name}",
            f"{samples}, {len(self._reference)} paintings",
        )
        if self._probe:
            scores["painted fraction"] = Score(
                float(self._probe(features).double().mean()),
                f"ridge probe, {inception.pooled_network_name}",
                f"{samples}, probe fitted to {self._probe_sample_count} of each class",
            )
        return scores | means

    def _read_pooled_features(self, paths: Sequence[Path], label: str) -> Tensor:
        return self._scorer.inception.extract_pooled_features(map(read_center_crop, tqdm(paths, label, disable=None)))
