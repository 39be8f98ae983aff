"""A style denoiser and a small decoder, distilled into one pass that takes both guidance scales as inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config
from sfumato.models.autoencoder import Decoder, DecoderConfig
from sfumato.models.blocks import LATENT_CHANNELS, conv3x3, to_channels_last
from sfumato.models.layers import zero_init
from sfumato.models.style_denoiser import StyleCondition, StyleDenoiser, StyleDenoiserConfig
from sfumato.ops.content_condition import BAND_CHANNELS, ContentCondition

TIMESTEP = 0.8
# The ranges that distillation samples from, log-uniformly
CONTENT_SCALE_RANGE = (0.5, 2.0)
STYLE_SCALE_RANGE = (1.0, 8.0)


class OneStepConfig(Config, frozen=True):
    decoder: DecoderConfig = DecoderConfig((128, 64, 32), (2, 2, 1))


class OneStepStylizer(nn.Module):
    def __init__(self, denoiser_config: StyleDenoiserConfig, config: OneStepConfig) -> None:
        super().__init__()
        self.config, self.denoiser, self.decoder = config, StyleDenoiser(denoiser_config), Decoder(config.decoder)
        self.guidance_mlp = nn.Sequential(
            nn.Linear(2, 64), nn.SiLU(), zero_init(nn.Linear(64, denoiser_config.embedding_dim))
        )
        self.bands_in = zero_init(conv3x3(BAND_CHANNELS, denoiser_config.widths[0]))
        self.features_in = zero_init(nn.Conv2d(denoiser_config.widths[0], config.decoder.widths[0], 1))
        self.quarter_in = zero_init(conv3x3(BAND_CHANNELS // 4, config.decoder.widths[1]))

    def predict(
        self,
        noise: Tensor,
        condition: ContentCondition,
        detail: Tensor,
        content_scale: Tensor,
        style_scale: Tensor,
        style: StyleCondition,
    ) -> Tensor:
        """Return clean latents and decoder features, concatenated. Styles blend as a weighted sum of these.

        `noise` is [batch, 4, height / 8, width / 8]. `detail` and both scales are [batch]. `style` comes from
        `self.denoiser.style_encoder`.
        """
        scales = torch.stack([3 * content_scale.log(), 2 * (style_scale / 3).log()], 1)
        style = StyleCondition(style.tokens, style.vector + self.guidance_mlp(scales))
        x, timestep = TIMESTEP * noise, torch.full_like(detail, TIMESTEP)
        residual = self.bands_in(to_channels_last(condition.bands))
        velocity, hidden = self.denoiser(x, timestep, condition.content, detail, style, residual=residual)
        return torch.cat([to_channels_last(x - TIMESTEP * velocity), self.features_in(hidden).float()], 1)

    def decode(self, prediction: Tensor, bands: Tensor) -> Tensor:
        """Return images [batch, 3, height, width] for the output of `predict`."""
        mid_band = F.pixel_shuffle(bands[:, :4], 2)
        fine_band = F.pixel_unshuffle(F.pixel_shuffle(bands[:, 4:], 4), 2)
        quarter = self.quarter_in(to_channels_last(torch.cat([mid_band, fine_band], 1)))
        features = prediction[:, LATENT_CHANNELS:].to(quarter.dtype)
        images: Tensor = self.decoder(prediction[:, :LATENT_CHANNELS], [features, quarter])
        return images

    def forward(
        self,
        noise: Tensor,
        condition: ContentCondition,
        detail: Tensor,
        content_scale: Tensor,
        style_scale: Tensor,
        style_latents: Tensor,
    ) -> Tensor:
        """Run the style encoder, `predict` and `decode`, as training does."""
        style = self.denoiser.style_encoder(style_latents)
        return self.decode(self.predict(noise, condition, detail, content_scale, style_scale, style), condition.bands)
