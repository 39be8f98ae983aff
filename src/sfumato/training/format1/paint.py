"""The hybrid text denoiser: rectified flow, with DINOv2 features for its motifs and for an alignment loss."""

import functools
import math
import re
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sfumato.config import Config, NonNegativeFloat, UnitFloat
from sfumato.data.cache import Column, compute_fingerprint
from sfumato.data.captions import CaptionConfig, get_caption
from sfumato.data.columns import build_latent_column, wrap_encoder
from sfumato.data.metadata import Record
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.data.texts import CaptionedDataset, Captioning
from sfumato.device import Runtime
from sfumato.encoders import dino
from sfumato.encoders.t5 import TextEncoder, get_text_width
from sfumato.errors import SfumatoError
from sfumato.pipelines.stages import decode_latents, sample_latents
from sfumato.storage.autoencoders import check_same_space, open_autoencoder
from sfumato.storage.format1.hybrid_denoiser import PATCH_SIZE, HybridDenoiser
from sfumato.storage.format1.lexicon import Lexicon
from sfumato.storage.format1.motifs import COMPONENT_COUNT, MotifEmbedding, Projection
from sfumato.storage.format1.paint_model import HybridStage, HybridStageConfig
from sfumato.storage.model_directory import read_weights
from sfumato.storage.paint_model import PaintModel, StageInputs
from sfumato.training.config import Recipe
from sfumato.training.format1.common import SAMPLE_COUNT, build_contact_sheet
from sfumato.training.task import Batch, Losses

DINO_COLUMN_NAME = "meaning"  # part of the file names in caches of format 1
MAX_FIT_ROW_COUNT = 32768  # for the motifs and the lexicon
CHUNK_SIZE = 1024
KMEANS_ITERATION_COUNT = 20


class PaintLossConfig(Config, frozen=True):
    text_dropout: UnitFloat = 0.1  # the motif is dropped with the text
    text_noise: NonNegativeFloat = 0.08
    late_dropout: UnitFloat = 0.1  # the fraction of samples that skip the late layers, for autoguidance
    repa_weight: NonNegativeFloat = 0.5
    motif_weight: NonNegativeFloat = 0.02


class PaintRecipe(Recipe, tag="paint-format1", frozen=True):
    autoencoder: str
    model: HybridStageConfig
    captions: CaptionConfig
    loss: PaintLossConfig


class PaintTask:
    def __init__(self, recipe: PaintRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.autoencoder = recipe, runtime, open_autoencoder(recipe.autoencoder)
        grid, channels = recipe.model.grid, self.autoencoder.channels
        size = grid * PATCH_SIZE * self.autoencoder.factor
        if (recipe.paintings.crop_size, recipe.model.denoiser.channels) != (size, channels):
            raise SfumatoError(f"paintings.crop_size must be {size} and model.denoiser.channels {channels}")
        latent = build_latent_column(self.autoencoder, runtime)
        load_dino = functools.cache(lambda: runtime.move_module(dino.Dino()))
        extract_features = wrap_encoder(runtime, lambda images: load_dino()(images, grid))

        def encode_with_flip(pixels: Tensor) -> Tensor:
            """The encoder is not equivariant, so a flipped crop has its own latents."""
            return torch.stack([latent.compute(pixels), latent.compute(pixels.flip(2))], 1)

        columns = [
            Column("latents", latent.fingerprint, encode_with_flip),
            Column(DINO_COLUMN_NAME, compute_fingerprint(dino.REPOSITORY, grid), extract_features, 2**20),
        ]
        self._encoder = TextEncoder(recipe.model.text, runtime)
        self._lexicon: Lexicon | None = None
        captioning = Captioning(recipe.captions, self._encoder)
        self.dataset_specs = {"paintings": DatasetSpec(recipe.paintings, columns, captioning)}

    def build_network(self, datasets: Datasets, initial_model: str | None) -> HybridDenoiser:
        config, self._paintings = self.recipe.model, datasets["paintings"]
        network = HybridDenoiser(config.denoiser, config.grid, get_text_width(config.text))
        if initial_model:
            check_same_space(initial_model, self.autoencoder)
            read_weights(initial_model, "denoiser", network)
            return network
        indices, class_tokens = range(min(self._paintings.row_count, MAX_FIT_ROW_COUNT)), []
        for start in indices[::CHUNK_SIZE]:
            features = self._paintings.read_samples(indices[start : start + CHUNK_SIZE])[DINO_COLUMN_NAME]
            class_tokens.append(features[:, 0].clone())
            if not start:
                fit_projection(network.project, features[:, 1:])
        fit_motifs(network.motifs, torch.cat(class_tokens), torch.Generator().manual_seed(self.recipe.train.seed))
        return network

    def compute_losses(self, network: HybridDenoiser, batch: Batch) -> Losses:
        config, device, rng, columns = self.recipe.loss, self.runtime.device, batch.rng, batch.read_columns()
        flip, text_draw, late_draw = rng.uniform(3).T
        latents = columns["latents"][range(len(flip)), (flip < 0.5).long()]
        keep_text, use_late = text_draw.to(device) >= config.text_dropout, late_draw.to(device) >= config.late_dropout
        features = columns[DINO_COLUMN_NAME].to(device)
        expected = project_features(network.project, features[:, 1:]).unflatten(1, (self.recipe.model.grid, -1))
        expected = torch.where(flip.to(device).view(-1, 1, 1, 1) < 0.5, expected.flip(2), expected).flatten(1, 2)
        motifs = assign_motifs(network.motifs, features[:, 0])
        x, time, target = (part.to(device) for part in self.recipe.model.process.add_noise(latents, rng))
        text = columns["text"]  # its noise is drawn last, because its length depends on the batch
        text = (text + config.text_noise * rng.normal(*text.shape[1:]) * text.ne(0)).to(device)
        conditions = text * keep_text.view(-1, 1, 1), torch.where(keep_text, motifs, -1), use_late
        offset = columns["squashed"].to(device)[:, None] * network.squashed
        with self.runtime.autocast():
            velocity, tokens = network.predict_with_tokens(x, time, *conditions, offset)
            predicted = network.meaning(F.layer_norm(tokens, tokens.shape[2:]))
            logits = network.compute_motif_logits(text)
        return {
            "denoising": F.mse_loss(velocity.float(), target),
            "alignment": config.repa_weight * (1 - F.cosine_similarity(predicted.float(), expected, 2).mean()),
            "motif": config.motif_weight * F.cross_entropy(logits, motifs),
        }

    def render_samples(self, network: HybridDenoiser, datasets: Datasets) -> Image.Image:
        columns, runtime = datasets["paintings"].read_samples(range(SAMPLE_COUNT)), self.runtime
        stage = HybridStage(self.recipe.model, network, self.autoencoder)
        rows = {"painting": runtime.move_tensor(columns["latents"][:, 0])}
        rows["from its caption"] = sample_latents(stage, StageInputs(columns["text"], range(SAMPLE_COUNT), runtime))
        return build_contact_sheet({name: decode_latents(stage, runtime, x) for name, x in rows.items()})

    def export_model(self, network: HybridDenoiser, directory: Path, card: str) -> None:
        self._lexicon = self._lexicon or self._build_lexicon(network.motifs)  # after any checkpoint is restored
        PaintModel(HybridStage(self.recipe.model, network, self.autoencoder, self._lexicon)).save(directory, card)

    def _build_lexicon(self, embedding: MotifEmbedding) -> Lexicon:
        """Count the pairs of a motif and a token of a title or tag in the training set."""
        paintings, config, chunks = self._paintings, self.recipe.captions, []
        assert isinstance(paintings, CaptionedDataset)
        rows = range(0, paintings.row_count, math.ceil(paintings.row_count / MAX_FIT_ROW_COUNT))
        for chunk in (rows[start : start + CHUNK_SIZE] for start in range(0, len(rows), CHUNK_SIZE)):
            columns = paintings.encode_columns(paintings.load_rows(chunk, [*map(np.random.default_rng, chunk)]))
            chunks.append(assign_motifs(embedding, columns[DINO_COLUMN_NAME][:, 0].to(self.runtime.device)))
        motifs, records = torch.cat(chunks).cpu(), [paintings.records[paintings.keys[row]] for row in rows]
        texts = [get_lexicon_text(record, config) for record in records]
        pairs = zip(self._encoder.tokenize(texts, truncate=True), motifs.tolist(), strict=True)
        entries = sorted((token, motif) for tokens, motif in pairs for token in set(tokens))
        lexicon = Lexicon(len(entries), len(embedding.bias))
        lexicon.entries.copy_(torch.tensor(entries))
        lexicon.sizes.copy_(motifs.bincount(minlength=len(embedding.bias)))
        return lexicon


def get_lexicon_text(record: Record, config: CaptionConfig) -> str:
    """Return the title and the subject tags of `record`, or its caption if `config.columns` is set."""
    if config.columns:
        return get_caption(record, config)
    tags = re.sub("[;/]", " ", record.get("subject_tags", ""))
    return f"{record.get('title') or get_caption(record, config)} {tags}"


def fit_projection(projection: Projection, features: Tensor) -> None:
    """Store the leading principal components of `features`, scaled to a mean variance of 1."""
    projection.mean.copy_(features.mean(0))
    centered = (features - projection.mean).flatten(0, -2)
    variances, axes = torch.linalg.eigh(centered.T @ centered / len(centered))
    scale = variances[-COMPONENT_COUNT:].mean().clamp(min=1e-2).sqrt()
    projection.axes.copy_(axes.flip(1)[:, :COMPONENT_COUNT] / scale)


def project_features(projection: Projection, features: Tensor) -> Tensor:
    return (features - projection.mean) @ projection.axes


def fit_motifs(embedding: MotifEmbedding, class_tokens: Tensor, generator: torch.Generator) -> None:
    """Store the centres of a spherical k-means of `class_tokens` [paintings, width]."""
    fit_projection(embedding.project, class_tokens)
    points = F.normalize(project_features(embedding.project, class_tokens))
    centers = points[torch.randperm(len(points), generator=generator)[torch.arange(len(embedding.bias)) % len(points)]]
    for _ in range(KMEANS_ITERATION_COUNT):
        centers = F.normalize((1e-3 * centers).index_add(0, (points @ centers.T).argmax(1), points))
    embedding.centres[:-1] = centers


def assign_motifs(embedding: MotifEmbedding, class_tokens: Tensor) -> Tensor:
    """Return the index of the nearest centre for each of `class_tokens`."""
    return (project_features(embedding.project, class_tokens) @ embedding.centres[:-1].T).argmax(1)
