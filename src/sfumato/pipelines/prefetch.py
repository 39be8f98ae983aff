"""Fills the hub cache with all that a model needs for offline inference."""

from PIL import Image

from sfumato.encoders.kl import HubConfig, download_autoencoder
from sfumato.pipelines.stylizer import Stylizer
from sfumato.pipelines.text_to_image import Painter
from sfumato.storage.autoencoders import open_autoencoder
from sfumato.storage.model_directory import read_settings
from sfumato.storage.style_model import StyleModel


def prefetch_model(source: str) -> None:
    """Load each network of `source` and each third-party network that it uses, which downloads and checks them."""
    match read_settings(source).get("task"):
        case "style":
            stylizer = Stylizer.from_pretrained(source, "cpu")
            stylizer.model.get_networks(2)  # a one-step model loads its multi-step denoiser on first use
            stylizer.encode_style(Image.new("RGB", (64, 64)))
            if stylizer.model.has_one_step and not isinstance(stylizer.model, StyleModel):
                from sfumato.storage.format1.perceptual_loss import PerceptualLoss

                PerceptualLoss(stylizer.runtime)
            if teacher := getattr(stylizer.model.autoencoder.config, "teacher", None):  # decodes at quality="best"
                download_autoencoder(HubConfig(teacher))
        case "autoencoder":
            open_autoencoder(source)
        case "super-resolution":
            pass
        case _:  # Painter names the problem of a directory that holds no model
            Painter.from_pretrained(source, "cpu").load_text_encoders()
