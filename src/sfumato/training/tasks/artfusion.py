"""ArtFusion's self-reconstruction (section 4 of the paper): a crop is its own content, style and target."""

from pathlib import Path

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sfumato.config import Config, NonNegativeFloat, UnitFloat
from sfumato.data.columns import build_latent_column, build_style_column
from sfumato.data.crops import CropConfig
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.device import Runtime
from sfumato.diffusion.samplers import make_noise_source
from sfumato.errors import SfumatoError
from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.media.tensors import to_images
from sfumato.models.artfusion_unet import ArtFusionConfig
from sfumato.ops.content_condition import normalize_latents
from sfumato.pipelines.style_sampling import sample_style_latents
from sfumato.storage.autoencoders import open_autoencoder
from sfumato.storage.style_model import Denoiser, StyleConfig, StyleModel, build_denoiser
from sfumato.training.config import Recipe
from sfumato.training.task import Batch, Losses
from sfumato.training.tasks.style import initialize_denoiser

SAMPLE_COUNT = 6


class DropoutConfig(Config, frozen=True):
    """The probabilities of the two single-condition cases, which exclude each other."""

    content_only: UnitFloat = 0.1
    style_only: UnitFloat = 0.5
    style_noise: NonNegativeFloat = 0.0  # the largest standard deviation of noise on the style vector

    def __post_init__(self) -> None:
        if self.content_only + self.style_only > 1:
            raise ValueError("the sum of content_only and style_only must be at most 1")


class ArtFusionRecipe(Recipe, tag="artfusion", frozen=True):
    autoencoder: str
    model: StyleConfig
    photos: CropConfig
    dropout: DropoutConfig

    def __post_init__(self) -> None:
        if not isinstance(self.model.denoiser, ArtFusionConfig):
            raise ValueError('the task artfusion requires model.denoiser.kind = "artfusion"')
        if self.paintings.crop_size != self.photos.crop_size:
            raise ValueError("paintings.crop_size and photos.crop_size must be equal")


class ArtFusionTask:
    def __init__(self, recipe: ArtFusionRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.autoencoder = recipe, runtime, open_autoencoder(recipe.autoencoder)
        multiple = StyleModel(recipe.model, self.autoencoder, lambda: build_denoiser(recipe.model)).size_multiple
        if recipe.paintings.crop_size % multiple:
            raise SfumatoError(f"paintings.crop_size must be a multiple of {multiple} for this model")
        latent, style = (
            build_latent_column(self.autoencoder, runtime),
            build_style_column(recipe.model.vgg_stages, runtime),
        )
        self.dataset_specs = {
            "paintings": DatasetSpec(recipe.paintings, [latent, style]),
            "photos": DatasetSpec(recipe.photos, [latent], required=False),
        }

    def build_network(self, datasets: Datasets, initial_model: str | None) -> Denoiser:
        return initialize_denoiser(self.recipe.model, self.autoencoder, initial_model)

    def compute_losses(self, network: Denoiser, batch: Batch) -> Losses:
        (latents, *conditions), device = self.build_examples(batch), self.runtime.device
        x, timestep, target = (part.to(device) for part in self.recipe.model.process.add_noise(latents, batch.rng))
        with self.runtime.autocast():
            prediction = network(x, timestep, *(condition.to(device) for condition in conditions))
        return {"denoising": F.mse_loss(prediction.float(), target)}

    def build_examples(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return latents, content, style vectors and `has_style`. A sample without style is a photo, if any exist."""
        dropout, rng, paintings = self.recipe.dropout, batch.rng, batch.read_columns()
        latents, style, case = paintings["latent"].clone(), paintings["style"], rng.uniform()
        has_style, has_content = case >= dropout.content_only, case < 1 - dropout.style_only
        if "photos" in batch.datasets and not has_style.all():
            latents[~has_style] = batch.read_columns("photos", ~has_style)["latent"]
        style = style + dropout.style_noise * rng.uniform(1) * rng.normal(style.shape[1])
        return latents, normalize_latents(latents) * has_content.view(-1, 1, 1, 1), style, has_style

    def render_samples(self, network: Denoiser, datasets: Datasets) -> Image.Image:
        model, runtime = StyleModel(self.recipe.model, self.autoencoder, network), self.runtime
        paintings = datasets["paintings"].read_samples(range(SAMPLE_COUNT))
        contents = datasets.get("photos", datasets["paintings"]).read_samples(range(SAMPLE_COUNT, 2 * SAMPLE_COUNT))
        latents, styles = runtime.move_tensor(contents["latent"]), [(paintings["style"].to(runtime.device), 1.0)]
        draw_noise = make_noise_source(latents.shape[1:], range(SAMPLE_COUNT), latents.device)
        results = sample_style_latents(
            model, runtime, normalize_latents(latents), styles, model.config.defaults, draw_noise
        )
        rows = {"style": runtime.move_tensor(paintings["latent"]), "content": latents, "result": results}
        with runtime.autocast():
            images = {name: to_images(self.autoencoder.decode(x)) for name, x in rows.items()}
        return build_labelled_rows(images, self.recipe.paintings.crop_size)

    def export_model(self, network: Denoiser, directory: Path, card: str) -> None:
        StyleModel(self.recipe.model, self.autoencoder, network).save(directory, card)
