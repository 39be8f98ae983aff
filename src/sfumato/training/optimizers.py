"""The optimisers, the learning-rate schedule and the exponential moving average of the weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sfumato.models.layers import BiasFreeLinear
from sfumato.training.adversarial import Discriminator
from sfumato.training.config import TrainConfig

# Parts of the names of input and conditioning layers, which stay with AdamW under `match_rms_adamw`
ADAMW_LAYERS = ("modulation", "conv_in", "time", "detail_mlp", "framing", "guidance")
DISCRIMINATOR_LR, DISCRIMINATOR_BETAS = 3e-4, (0.3, 0.99)


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates (Jordan et al. 2024).

    `torch.optim.Muon` takes no convolution kernels, and uses bfloat16 even on CPUs where that is very slow.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float, lr_adjustment: str) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})
        self.match_rms = lr_adjustment == "match_rms_adamw"

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad.flatten(1)
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(gradient))
                momentum.lerp_(gradient, 1 - group["momentum"])
                update, (rows, columns) = (
                    orthogonalize_matrix(gradient.lerp(momentum, group["momentum"])),
                    gradient.shape,
                )
                scale = math.sqrt(0.04 * max(rows, columns) if self.match_rms else max(1, rows / columns))
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update.reshape(parameter.shape), alpha=group["lr"] * scale)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` near 1, by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    x: Tensor = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def split_parameters(network: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Return the parameters of the model, and those of the discriminators in `network`."""
    adversarial = [x for module in network.modules() if isinstance(module, Discriminator) for x in module.parameters()]
    return _exclude_parameters(network.parameters(), adversarial), adversarial


def build_optimizers(network: nn.Module, config: TrainConfig) -> list[torch.optim.Optimizer]:
    """Return AdamW, then Muon if `config.muon_lr` is set, then Adam for any discriminators."""
    parameters, adversarial = split_parameters(network)
    layers = [layer for name, layer in network.named_modules() if _uses_muon(name, layer, config)]
    hidden = _exclude_parameters((layer.get_parameter("weight") for layer in layers), adversarial)
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(
            _exclude_parameters(parameters, hidden),
            config.learning_rate,
            config.betas,
            1e-8,
            config.weight_decay,
            fused=True,
        )
    ]
    if hidden:
        optimizers.append(Muon(hidden, config.muon_lr, config.weight_decay, config.muon_lr_adjustment))
    if adversarial:
        group = {"params": adversarial, "constant_lr": True}
        optimizers.append(torch.optim.Adam([group], DISCRIMINATOR_LR, DISCRIMINATOR_BETAS, fused=True))
    return optimizers


def compute_lr_scale(config: TrainConfig, step: int, progress: float) -> float:
    """A linear warm-up, a plateau and a linear decay. `progress` is the fraction of the budget that is spent."""
    decay = (1 - progress) / config.lr_decay_fraction if config.lr_decay_fraction else 1.0
    return min(1.0, (step + 1) / (config.warmup_steps + 1), decay)


@torch.no_grad()
def update_ema(ema: nn.Module, network: nn.Module, decay: float, update_count: int) -> None:
    """Update the moving average, with ArtFusion's warm-up. `update_count` starts at 1."""
    weight = 1 - min(decay, (1 + update_count) / (10 + update_count))
    torch._foreach_lerp_(list(ema.parameters()), list(network.parameters()), weight)


def _uses_muon(name: str, layer: nn.Module, config: TrainConfig) -> bool:
    if not (config.muon_lr and isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.requires_grad):
        return False
    if config.muon_lr_adjustment == "match_rms_adamw":
        return min(layer.weight.shape[:2]) >= 32 and not any(part in name for part in ADAMW_LAYERS)
    return min(layer.weight.shape[:2]) >= 16 and isinstance(layer, nn.Conv2d | BiasFreeLinear)


def _exclude_parameters(parameters: Iterable[nn.Parameter], excluded: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    ids = set(map(id, excluded))
    return [parameter for parameter in parameters if id(parameter) not in ids]
