"""The text-to-latent model: rectified flow with REPA (Yu et al. 2025), on random crops with their framing."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from sfumato.config import Config, NonNegativeFloat, UnitFloat
from sfumato.data.captions import CaptionConfig, get_genre
from sfumato.data.columns import PIXEL_COLUMN
from sfumato.data.metadata import Record
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.data.tags import build_tag_column
from sfumato.data.texts import CaptionedDataset, Captioning
from sfumato.device import Runtime
from sfumato.encoders import dino
from sfumato.encoders.t5 import TextEncoder
from sfumato.errors import SfumatoError
from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.media.tensors import from_uint8, to_images
from sfumato.models.blocks import rms_norm
from sfumato.models.layers import build_mlp
from sfumato.models.paint_denoiser import PaintDenoiser
from sfumato.pipelines.stages import decode_latents, sample_latents
from sfumato.rng import PerSampleGenerator
from sfumato.storage.autoencoders import check_same_space, open_autoencoder
from sfumato.storage.model_directory import read_weights
from sfumato.storage.paint_model import (
    MAX_LOG_ASPECT,
    LatentConfig,
    LatentStage,
    PaintModel,
    StageInputs,
    build_paint_denoiser,
    is_hybrid_model,
)
from sfumato.training.config import Recipe
from sfumato.training.task import Batch, Losses

SHEET_COLUMN_COUNT = 6


class PaintLossConfig(Config, frozen=True):
    text_dropout: UnitFloat = 0.1
    mid_dropout: UnitFloat = 0.5  # the fraction of text-free samples that skip the middle stage, for autoguidance
    repa_weight: NonNegativeFloat = 0.4  # 0 trains without DINOv2


class PaintRecipe(Recipe, tag="paint", frozen=True):
    autoencoder: str
    model: LatentConfig
    captions: CaptionConfig
    loss: PaintLossConfig
    tags: bool = True  # add model-labelled subjects and colours to the caption variants

    def __post_init__(self) -> None:
        if self.paintings.resolution_range:
            raise ValueError("this recipe crops whole paintings itself: remove paintings.resolution_range")


class DenoiserWithRepaHead(nn.Module):
    """The head predicts the DINOv2 features of the 2 x 2 patches under each middle token. It is not exported."""

    def __init__(self, denoiser: PaintDenoiser, width: int) -> None:
        super().__init__()
        self.denoiser, self.repa = denoiser, build_mlp(width, 2 * width, 4 * dino.WIDTH)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        velocity, tokens = self.denoiser(*inputs)
        return velocity, self.repa(rms_norm(tokens, 2)).float().unflatten(2, (4, dino.WIDTH))


def crop_with_framing(
    images: Tensor, records: Sequence[Record], resolution: int, rng: PerSampleGenerator
) -> tuple[Tensor, Tensor]:
    """Return random crops of whole paintings that were resized to squares, and their framing condition [batch, 3].

    Half of the crops move toward a square aspect ratio, and portraits are often cut to the head and shoulders.
    """
    log_aspect, log_sharpness, is_portrait = torch.tensor([_read_geometry(x, resolution) for x in records]).T
    (close_up, wide, zoom, to_square, left, top, flip), (aspect_noise, left_noise) = rng.uniform(7).T, rng.normal(2).T
    ordinary_zoom = torch.where(wide < 0.7, 0.88 + 0.12 * zoom, 0.68 + 0.2 * zoom)
    zoom = torch.where(close_up < 0.35 * is_portrait, 0.5 + 0.25 * zoom, ordinary_zoom)
    change = torch.where(to_square < 0.5, -log_aspect, 0.08 * aspect_noise).clamp(-0.35, 0.35)
    extent = zoom * torch.stack([change, -change]).clamp(max=0).exp()  # [2, batch]: fractions of width and height
    portrait_offset = torch.stack([0.5 + 0.15 * left_noise, 0.3 * top]).clamp(0, 1)
    origin = torch.where(is_portrait > 0, portrait_offset, torch.stack([left, top])) * (1 - extent)
    x, y = (origin[..., None] + extent[..., None] * (torch.arange(resolution) + 0.5) / resolution).to(images.device)
    x = torch.where(flip.to(x.device)[:, None] < 0.5, x.flip(1), x)
    grid = 2 * torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3) - 1
    log_zoom = extent.prod(0).log() / 2
    framing = torch.stack([log_aspect + change, log_zoom, (log_zoom + log_sharpness).clamp(max=0)], 1)
    return F.grid_sample(images, grid, "bicubic", "border", False).clamp(-1, 1), framing.to(images.device)


def _read_geometry(record: Record, resolution: int) -> tuple[float, float, float]:
    """Return log(aspect ratio), log(source resolution / `resolution`), and 1 for a portrait."""
    width, height = float(record["source_width"]), float(record["source_height"])
    try:  # the column `aspect` holds the true ratio of a file that was resized to a square
        log_aspect = min(max(math.log(float(record.get("aspect") or width / height)), -MAX_LOG_ASPECT), MAX_LOG_ASPECT)
    except ValueError as error:
        raise SfumatoError(f"the column aspect must be a number above 0, got {record['aspect']!r}") from error
    return log_aspect, math.log(math.sqrt(width * height) / resolution), get_genre(record) == "portrait"


class PaintTask:
    def __init__(self, recipe: PaintRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime = recipe, runtime
        self.autoencoder = runtime.move_module(open_autoencoder(recipe.autoencoder))
        captioning = Captioning(recipe.captions, TextEncoder(recipe.model.text, runtime))
        columns = [PIXEL_COLUMN, build_tag_column(runtime)] if recipe.tags else [PIXEL_COLUMN]
        self.dataset_specs = {"paintings": DatasetSpec(recipe.paintings, columns, captioning)}

    def build_network(self, datasets: Datasets, initial_model: str | None) -> DenoiserWithRepaHead:
        denoiser = build_paint_denoiser(self.recipe.model)
        if initial_model:
            if is_hybrid_model(initial_model):
                raise SfumatoError(f"{initial_model} has the network of format 1: use the recipe format1/paint")
            check_same_space(initial_model, self.autoencoder)
            read_weights(initial_model, "denoiser", denoiser)
        self._dino = self.runtime.move_module(dino.Dino()) if self.recipe.loss.repa_weight else None
        network = DenoiserWithRepaHead(denoiser, self.recipe.model.denoiser.widths[2])
        network.repa.requires_grad_(bool(self._dino))
        return network

    def compute_losses(self, network: nn.Module, batch: Batch) -> Losses:
        config, device, columns = self.recipe.loss, self.runtime.device, batch.read_columns()
        dataset = batch.datasets["paintings"]
        assert isinstance(dataset, CaptionedDataset)
        records = [dataset.records[dataset.keys[row]] for row, _ in columns["caption_ids"].tolist()]
        resolution = self.recipe.model.denoiser.latent_size * self.autoencoder.factor
        images, framing = crop_with_framing(from_uint8(columns["pixels"].to(device)), records, resolution, batch.rng)
        text_draw, mid_draw = batch.rng.uniform(2).to(device).T
        keep_text = text_draw >= config.text_dropout
        text, use_mid = columns["text"].to(device) * keep_text.view(-1, 1, 1), mid_draw >= config.mid_dropout
        with self.runtime.autocast():
            with torch.no_grad():
                latents = self.autoencoder.encode(images).float().cpu()
            x, time, target = (part.to(device) for part in self.recipe.model.process.add_noise(latents, batch.rng))
            velocity, predicted = network(x, time / 1000, text, framing, keep_text | use_mid)
            losses = {"denoising": F.mse_loss(velocity, target)}
            if self._dino:
                features = self._dino(images, latents.shape[2] // 2)[:, 1:]
                features = (features - 0.7 * features.mean(1, keepdim=True)).mT.unflatten(
                    2, (latents.shape[2] // 2, -1)
                )
                expected = F.pixel_unshuffle(features, 2).flatten(2).mT.unflatten(2, (-1, 4)).mT
                losses["repa"] = config.repa_weight * (1 - F.cosine_similarity(predicted, expected, 3).mean())
        return losses

    def render_samples(self, network: DenoiserWithRepaHead, datasets: Datasets) -> Image.Image:
        columns, stage = datasets["paintings"].read_samples(range(SHEET_COLUMN_COUNT)), self._build_stage(network)
        latents = sample_latents(stage, StageInputs(columns["text"], range(SHEET_COLUMN_COUNT), self.runtime))
        rows = {"painting": from_uint8(columns["pixels"])}
        rows["from its caption"] = decode_latents(stage, self.runtime, latents)
        return build_labelled_rows({name: to_images(row) for name, row in rows.items()}, 256)

    def export_model(self, network: DenoiserWithRepaHead, directory: Path, card: str) -> None:
        PaintModel(self._build_stage(network)).save(directory, card)

    def _build_stage(self, network: DenoiserWithRepaHead) -> LatentStage:
        return LatentStage(self.recipe.model, network.denoiser, self.autoencoder)
