"""The one interface to a latent space: `encode`, `decode`, `channels` and `factor`."""

import hashlib

from sfumato.encoders.kl import F16Config, HubConfig, KlAutoencoder
from sfumato.models.autoencoder import DistilledAutoencoder, DistilledAutoencoderConfig
from sfumato.models.tiny_autoencoder import TinyAutoencoder, TinyConfig

Autoencoder = DistilledAutoencoder | TinyAutoencoder | KlAutoencoder
AutoencoderConfig = DistilledAutoencoderConfig | TinyConfig | HubConfig | F16Config


def build_autoencoder(config: AutoencoderConfig) -> Autoencoder:
    if isinstance(config, DistilledAutoencoderConfig):
        return DistilledAutoencoder(config)
    return TinyAutoencoder(config) if isinstance(config, TinyConfig) else KlAutoencoder(config)


def load_full_autoencoder(autoencoder: Autoencoder) -> Autoencoder:
    """Return the teacher of a distilled or tiny `autoencoder`, or else `autoencoder` itself."""
    config = autoencoder.config
    return autoencoder if isinstance(config, HubConfig | F16Config) else KlAutoencoder(HubConfig(config.teacher))


def hash_encoder_weights(autoencoder: Autoencoder) -> str:
    """Return a hash of the weights that determine the latents, in float16 as a model directory stores them."""
    digest = hashlib.sha256()
    for name, tensor in autoencoder.state_dict().items():
        if "decoder." not in name:
            digest.update(tensor.half().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
