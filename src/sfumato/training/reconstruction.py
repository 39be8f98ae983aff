"""The loss of a network that reconstructs images: L1, VGG and adversarial terms."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, NonNegativeFloat, NonNegativeInt
from sfumato.device import Runtime
from sfumato.encoders.vgg import Vgg, load_vgg
from sfumato.training.adversarial import Adversary, PixelDiscriminator, add_adversarial_losses, compute_ramp
from sfumato.training.losses import VGG_STAGE_COUNT, compute_feature_distance
from sfumato.training.task import Losses


class ReconstructionLossConfig(Config, frozen=True):
    l1: NonNegativeFloat = 1.0
    low_frequency_l1: NonNegativeFloat = 0.0  # on the means of 8 x 8 blocks
    perceptual: NonNegativeFloat = 1.0
    adversarial: NonNegativeFloat = 0.35  # the norm of its gradient, relative to that of the terms above
    adversarial_start_step: NonNegativeInt = 500  # until then only the discriminator trains
    adversarial_ramp_steps: NonNegativeInt = 1000


class ReconstructionLoss:
    def __init__(self, config: ReconstructionLossConfig, runtime: Runtime) -> None:
        self.config, self.runtime = config, runtime

    def add_discriminator(self, model: nn.Module) -> nn.ModuleDict:
        """Return the network to train: `model`, and a `discriminator` unless the adversarial weight is 0."""
        return nn.ModuleDict(
            {"model": model} | ({"discriminator": PixelDiscriminator()} if self.config.adversarial else {})
        )

    def __call__(self, network: nn.ModuleDict, output: Tensor, target: Tensor, step: int) -> Losses:
        config = self.config

        def compute_losses(images: Tensor) -> Losses:
            error = images - target
            losses = {
                "l1": config.l1 * error.abs().mean() + config.low_frequency_l1 * F.avg_pool2d(error, 8).abs().mean()
            }
            if config.perceptual:
                with self.runtime.autocast():
                    features = [self._vgg(self.runtime.move_tensor(x)) for x in (images, target)]
                losses["perceptual"] = (
                    config.perceptual * torch.stack([*map(compute_feature_distance, *features)]).mean()
                )
            return losses

        weight = config.adversarial * compute_ramp(step, config.adversarial_start_step, config.adversarial_ramp_steps)
        adversaries = {"discriminator": Adversary(network["discriminator"], weight)} if config.adversarial else {}
        return add_adversarial_losses(output, target, compute_losses, adversaries, self.runtime)

    @functools.cached_property
    def _vgg(self) -> Vgg:
        return self.runtime.move_module(load_vgg(VGG_STAGE_COUNT))
