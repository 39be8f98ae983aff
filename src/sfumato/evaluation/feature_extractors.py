"""The feature extractors of the scores. They run in IEEE float32, so that scores are comparable across devices."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from sfumato.device import Runtime
from sfumato.encoders.checkpoints import read_checkpoint
from sfumato.encoders.vgg import load_vgg
from sfumato.errors import SfumatoError
from sfumato.extras import require_extra
from sfumato.hub import download_file
from sfumato.media.tensors import to_tensor, to_uint8

INCEPTION = "timm/inception_v3.tv_in1k"
FID_INCEPTION = "inception-2015-12-05"
LPIPS_HEADS = Path(__file__).parents[1] / "assets" / "lpips" / "vgg.safetensors"
POOLED_RESOLUTION = 224
BATCH_SIZE = 16


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Run CUDA convolutions and matrix products in IEEE float32, and restore the settings afterwards."""
    convolution, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = convolution.allow_tf32, matmul.allow_tf32
    convolution.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        convolution.allow_tf32, matmul.allow_tf32 = previous


class Lpips:
    """LPIPS (Zhang et al. 2018) on VGG-16, with the v0.1 heads."""

    def __init__(self, runtime: Runtime) -> None:
        self._heads = [head.view(1, -1, 1, 1).to(runtime.device) for _, head in sorted(load_file(LPIPS_HEADS).items())]
        self._runtime, self._vgg = runtime, runtime.move_module(load_vgg(5))

    @disable_tf32()
    def extract_features(self, image: Image.Image) -> list[Tensor]:
        """Return the five VGG feature maps of `image` at 256 px."""
        features: list[Tensor] = self._vgg(_resize_to_batch([image], 256, self._runtime))
        return features

    @disable_tf32()
    def compute_distance(self, first: list[Tensor], second: list[Tensor]) -> float:
        return sum(
            float(F.conv2d((F.normalize(x, eps=1e-10) - F.normalize(y, eps=1e-10)).square(), head).mean())
            for x, y, head in zip(first, second, self._heads, strict=True)
        )


class Inception:
    """Inception v3. With `fid_weights`, a file of the standard FID weights, pooled features come from that network."""

    def __init__(self, runtime: Runtime, fid_weights: Path | None = None) -> None:
        require_extra("evaluate", "scoring")
        import timm

        self._fid_network = fid_weights and runtime.move_module(_load_fid_network(fid_weights))
        self.pooled_network_name = FID_INCEPTION if fid_weights else INCEPTION
        network: Any = timm.create_model("inception_v3", num_classes=0)
        weights = load_file(download_file(INCEPTION, "model.safetensors", "Inception"))
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        self._runtime, self._network = runtime, runtime.move_module(network).requires_grad_(False).eval()

    @disable_tf32()
    def extract_local_features(self, image: Image.Image) -> Tensor:
        """Return the features after the second pooling, at 512 px: [positions, 192]."""
        x = _resize_to_batch([image], 512, self._runtime)
        for name, layer in self._network.named_children():
            x = layer(x)
            if name == "Pool2":
                break
        return x[0].flatten(1).T.cpu()

    @disable_tf32()
    def extract_pooled_features(self, images: Iterable[Image.Image], resolution: int = POOLED_RESOLUTION) -> Tensor:
        """Return the last features [images, 2048] of `images`, resized to `resolution` px and then to 299 px."""
        resized, features = (resize_square(image, resolution) for image in images), []
        while batch := list(itertools.islice(resized, BATCH_SIZE)):
            if self._fid_network:
                features.append(self._fid_network(to_uint8(self._runtime.move_tensor(to_tensor(*batch))))[0].cpu())
            else:
                features.append(self._network(_resize_to_batch(batch, 299, self._runtime)).cpu())
        return torch.cat(features)


def resize_square(image: Image.Image, side: int) -> Image.Image:
    return image.resize((side, side), Image.Resampling.BICUBIC)


def _resize_to_batch(images: Iterable[Image.Image], side: int, runtime: Runtime) -> Tensor:
    return runtime.move_tensor(to_tensor(*(resize_square(image, side) for image in images)))


def _load_fid_network(path: Path) -> Any:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    torch.save(read_checkpoint(path), tensors_only := io.BytesIO())  # torch-fidelity would unpickle any object
    tensors_only.seek(0)
    try:
        return FeatureExtractorInceptionV3("inception", ["2048"], tensors_only)
    except RuntimeError as error:
        raise SfumatoError(f"{path} does not hold the weights of {FID_INCEPTION}") from error
