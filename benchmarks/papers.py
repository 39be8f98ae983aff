"""Time the two papers' networks at full size, on random weights.

A peer's command prints its seconds after warm-up last. That of --artfusion is given the side, and paints one image from
a new style in 10 steps with both kinds of guidance. That of --imagen takes one guided step of each network.
"""

from functools import partial

import torch
from PIL import Image
from timing import build_parser, compare_with_peer, time_function

from sfumato import Stylizer
from sfumato.device import Runtime
from sfumato.encoders.kl import F16Config, KlAutoencoder
from sfumato.encoders.t5 import get_text_width
from sfumato.pipelines import stages
from sfumato.storage.paint_model import BaseStage, PaintModel, StageInputs, UpscalerStage, build_unet
from sfumato.storage.style_model import StyleModel, build_denoiser
from sfumato.training.recipes import load_recipe

parser = build_parser(__doc__)
parser.add_argument("--side", type=int, default=512)
parser.add_argument("--artfusion")
parser.add_argument("--imagen")
arguments = parser.parse_args()
runtime = Runtime.from_device(arguments.device)
print(runtime)


def randomize_weights(network):
    for parameter in network.requires_grad_(False).eval().parameters():
        if not parameter.any():
            parameter.normal_(std=0.01)
    return runtime.move_module(network)


def time_cascade():
    base, upscaler = (load_recipe(f"t2c-paper-{name}").model for name in ("base", "upscaler"))
    model = PaintModel(
        BaseStage(base, randomize_weights(build_unet(base))),
        UpscalerStage(upscaler, randomize_weights(build_unet(upscaler))),
    )
    model = model.with_settings(lambda _: {"steps": 1})
    batch = StageInputs(torch.randn(1, 12, get_text_width(base.text)), [0], runtime)

    @torch.inference_mode()
    def run_steps():
        stages.sample_upscaler(model.upscaler, batch, stages.sample_base(model.first, batch)).cpu()

    seconds = time_function("Text-to-Classic, a guided step of each network", run_steps, 3)
    if arguments.imagen:
        compare_with_peer(arguments.imagen, timings={"ours": seconds})


def time_artfusion():
    config = load_recipe("artfusion-paper").model
    stylizer = Stylizer(
        StyleModel(config, KlAutoencoder(F16Config()), randomize_weights(build_denoiser(config))), runtime
    )
    image = Image.effect_noise((arguments.side, arguments.side), 60).convert("RGB")
    paint = partial(stylizer, image, image)
    seconds = time_function(f"ArtFusion, {arguments.side} px, 10 steps", paint, warm_up=partial(paint, steps=1))
    if arguments.artfusion:
        compare_with_peer(arguments.artfusion, arguments.side, timings={"ours": seconds})


time_cascade()
time_artfusion()
