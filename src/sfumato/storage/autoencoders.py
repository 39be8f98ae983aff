"""Loading the autoencoder that a model or a recipe names."""

from pathlib import Path
from typing import Any, cast

from torch import nn

from sfumato.config import parse_config
from sfumato.encoders.autoencoders import Autoencoder, AutoencoderConfig, build_autoencoder, hash_encoder_weights
from sfumato.encoders.kl import HubConfig, KlAutoencoder, load_f16
from sfumato.errors import SfumatoError
from sfumato.storage.model_directory import ModelSource, load_network, read_settings


def load_autoencoder(source: ModelSource, config: AutoencoderConfig) -> Autoencoder:
    """Load the autoencoder of the model `source`. One from the hub is not in the model's directory."""
    if isinstance(config, HubConfig):
        return KlAutoencoder(config)
    return load_network(source, "autoencoder", lambda: build_autoencoder(config))


def open_autoencoder(source: str) -> Autoencoder:
    """Open a kl-f16 checkpoint, a diffusers autoencoder on the hub, one of ours, or the one inside a model."""
    if not source:
        raise SfumatoError("this recipe needs the kl-f16 checkpoint: pass --set autoencoder=PATH")
    if Path(source).is_file():
        return load_f16(Path(source))
    values = read_settings(source)
    if values.get("_class_name") and not Path(source).is_dir():
        return KlAutoencoder(HubConfig(source))
    table, kind = values.get("model", {}), cast(Any, AutoencoderConfig)
    if not ("autoencoder" in table or values.get("task") == "autoencoder") or table.get("autoencoder", table) is None:
        raise SfumatoError(f"{source} holds no autoencoder")
    return load_autoencoder(source, parse_config(table.get("autoencoder", table), kind, source))


def check_same_space(model: str, autoencoder: Autoencoder) -> None:
    """A denoiser's weights mean nothing in another autoencoder's latents."""
    if hash_encoder_weights(open_autoencoder(model)) != hash_encoder_weights(autoencoder):
        raise SfumatoError(f"{model} works in other latents than the recipe: add --set autoencoder={model}")


def get_stored_networks(denoiser: nn.Module, autoencoder: Autoencoder) -> dict[str, nn.Module]:
    """Return the networks of a model directory, by file name. An autoencoder from the hub is not copied."""
    return {"denoiser": denoiser} | ({} if isinstance(autoencoder.config, HubConfig) else {"autoencoder": autoencoder})
