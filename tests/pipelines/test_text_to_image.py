import json

import numpy as np
import pytest
import torch
from PIL import Image

from sfumato import Painter, SfumatoError
from sfumato.device import Runtime
from sfumato.media.reading import read_image
from sfumato.media.tensors import to_images, to_tensor
from sfumato.pipelines.paint_options import resolve_size
from sfumato.pipelines.stages import InitialImage, sample_latents
from sfumato.storage.paint_model import PaintModel, StageInputs

PROMPT = "a red harbour"
FLOAT32 = Runtime(torch.device("cpu"))
GREY, WHITE = Image.new("RGB", (32, 32), "grey"), Image.new("L", (32, 32), 255)


@pytest.fixture(scope="module")
def tiny(tiny_paint_model):
    return Painter(PaintModel.load(tiny_paint_model), FLOAT32)


@pytest.fixture(scope="module")
def tiny_cascade(paint_fixtures):
    return Painter(PaintModel.load(paint_fixtures / "cascade"), FLOAT32)


@pytest.fixture(params=["tiny", "tiny_cascade"])
def any_painter(request):
    return request.getfixturevalue(request.param)


def test_image_is_the_same_alone_in_a_batch_and_from_its_metadata(any_painter, mean_absolute_error):
    other, batched = any_painter.batch(["a vase of blue flowers at dusk", PROMPT], seed=6, negative_prompt="snow")
    metadata = json.loads(batched.info["sfumato"])
    alone = any_painter(metadata["prompt"], seed=metadata["seed"], negative_prompt=metadata["negative_prompt"])
    assert metadata["seed"] == 7
    assert mean_absolute_error(alone, batched) < 0.1
    assert mean_absolute_error(alone, other) > 5


def test_negative_prompt_equal_to_the_prompt_cancels_guidance(any_painter, mean_absolute_error):
    unguided = any_painter(PROMPT, guidance=1)
    assert mean_absolute_error(any_painter(PROMPT, guidance=5, negative_prompt=PROMPT), unguided) < 0.1
    assert mean_absolute_error(any_painter(PROMPT, guidance=5), unguided) > 1


def test_guided_fraction_of_zero_equals_no_guidance(any_painter, mean_absolute_error):
    painter = Painter(any_painter.model.with_settings(lambda _: {"guided_fraction": 0.0}), FLOAT32)
    assert mean_absolute_error(painter(PROMPT, guidance=5), any_painter(PROMPT, guidance=1)) < 0.1


@pytest.mark.parametrize(("steps", "expected_batch_sizes"), [(1, [2]), (5, [2, 2, 2, 1, 1])])
def test_only_the_first_steps_are_guided(tiny, steps, expected_batch_sizes):
    painter, batch_sizes = Painter(tiny.model.with_settings(lambda _: {"guided_fraction": 0.5}), FLOAT32), []
    with painter.model.first.network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        painter(PROMPT, steps=steps, guidance=5)
    assert batch_sizes == expected_batch_sizes


def test_bundled_model_follows_the_prompt(painter):
    dark, snow = (np.mean(image) for image in painter.batch(["a portrait by Rembrandt", "a snowy field"], steps=3))
    assert dark + 40 < snow


def test_bfloat16_gives_nearly_the_same_image(any_painter, mean_absolute_error):
    half = Painter(any_painter.model, Runtime(torch.device("cpu"), torch.bfloat16))
    assert 0 < mean_absolute_error(any_painter(PROMPT, steps=1), half(PROMPT, steps=1)) < 6


@pytest.mark.parametrize(
    ("size", "aspect", "expected"),
    [
        ("768X512", None, (768, 512)),
        ((256, np.int64(2048)), None, (256, 2048)),
        (1024, "16:9", (1024, 576)),
        ("600", 0.5, (300, 600)),
        (None, "2:3", (256, 384)),
        (None, "1.5", (384, 256)),
    ],
)
def test_size_and_aspect_resolve_to_width_and_height(size, aspect, expected):
    assert resolve_size(size, aspect, 256) == expected


def test_aspect_conditions_the_denoiser_and_needs_no_style_model(tiny_paint_model, mean_absolute_error):
    painter = Painter.from_pretrained(tiny_paint_model, "cpu").to("cpu")
    wide = painter(PROMPT, aspect="2:1")
    assert wide.size == (64, 32)
    assert mean_absolute_error(wide, painter(PROMPT).resize(wide.size, Image.LANCZOS)) > 0.5
    assert "stylizer" not in vars(painter)


def test_larger_size_is_the_enlarged_image_repainted_in_the_given_style(tiny, stylizer):
    enlarged = tiny(PROMPT, seed=2).resize((256, 256), Image.LANCZOS)
    assert tiny(PROMPT, seed=2, size=256, style="ink").tobytes() == stylizer(enlarged, "ink", seed=2).tobytes()


def test_repainting_keeps_the_composition_and_adds_fine_detail(painter, mean_absolute_error):
    sample, repainted = (painter("poplars by a river", steps=4, size=size) for size in (None, 640))
    assert mean_absolute_error(repainted.resize((16, 16)), sample.resize((16, 16))) < 20
    images = repainted, sample.resize(repainted.size, Image.LANCZOS)
    detail, enlarged_detail = (np.abs(np.diff(np.asarray(image, float), 2, 0)).mean() for image in images)
    assert detail > 2 * enlarged_detail


def test_model_without_aspect_conditioning_is_cropped_not_stretched(tiny_cascade, monkeypatch):
    monkeypatch.setitem(vars(tiny_cascade), "stylizer", lambda image, *_, **__: image)
    expected = tiny_cascade(PROMPT).resize((512, 512), Image.LANCZOS).crop((0, 128, 512, 384))
    assert tiny_cascade(PROMPT, size=(512, 256)).tobytes() == expected.tobytes()


def test_strength_moves_from_the_image_to_a_result_that_ignores_it(tiny, make_image, mean_absolute_error):
    image, autoencoder = make_image(1, (32, 32)), tiny.model.first.autoencoder
    (reconstruction,) = to_images(autoencoder.decode(autoencoder.encode(to_tensor(image))))
    errors = [mean_absolute_error(tiny(PROMPT, image=image, strength=x), reconstruction) for x in (0.01, 0.3, 0.6, 1)]
    assert errors == sorted(errors)
    assert errors[0] < errors[-1] / 20
    assert tiny(PROMPT, image=image, strength=0).tobytes() == image.tobytes()
    assert tiny(PROMPT, image=image, strength=1).tobytes() == tiny(PROMPT, image=GREY, strength=1).tobytes()


@pytest.mark.parametrize(("size", "mode"), [((32, 32), "RGB"), ((131, 77), "RGBA")])
def test_pixels_outside_the_mask_are_unchanged(tiny, make_image, size, mode):
    image, mask = make_image(1, size).convert(mode), Image.new("L", size)
    if mode == "RGBA":
        image.putalpha(200)
    mask.paste(255, (3, 5, 20, 22))
    is_changed = (np.asarray(tiny(PROMPT, image=image, mask=mask)) != np.asarray(image)).any(2)
    assert not is_changed[np.asarray(mask) == 0].any()
    assert is_changed[np.asarray(mask) > 0].mean() > 0.9


def test_latents_outside_the_mask_stay_those_of_the_image(tiny, make_image):
    stage, pixels, mask = tiny.model.first, to_tensor(make_image(1, (32, 32))), torch.zeros(1, 1, 32, 32)
    mask[..., :9] = 1
    latents = sample_latents(stage, StageInputs(torch.ones(1, 2, 8), [0], FLOAT32), InitialImage(pixels, 1.0, mask))
    is_kept = (latents - stage.autoencoder.encode(pixels)).abs().amax((0, 1, 2)) < 1e-4
    assert is_kept.tolist() == [False, False, True, True]


def test_variations_use_the_stored_prompt(tiny):
    image = tiny(PROMPT)
    first, second = tiny.create_variations(image, count=2, strength=0.5)
    assert first.tobytes() != second.tobytes()
    assert np.abs(np.asarray(second, int) - tiny(PROMPT, image=image, strength=0.5, seed=1)).max() <= 1
    with pytest.raises(SfumatoError, match="no stored prompt"):
        tiny.create_variations(GREY)


def test_output_types_hold_the_same_pixels(tiny):
    expected = np.asarray(tiny(PROMPT)) / 255
    np.testing.assert_allclose(tiny(PROMPT, output_type="np"), expected, atol=1e-6)
    np.testing.assert_allclose(tiny(PROMPT, output_type="pt").permute(1, 2, 0), expected, atol=1e-6)


def test_generator_repeats_and_advances(tiny):
    generator = torch.Generator().manual_seed(1)
    first, second = (tiny(PROMPT, generator=generator).tobytes() for _ in range(2))
    assert second != first == tiny(PROMPT, generator=generator.manual_seed(1)).tobytes()


def test_progress_sums_to_one(any_painter):
    fractions = []
    any_painter.batch([PROMPT, "snow"], callback=fractions.append)
    assert len(fractions) > 3
    assert sum(fractions) == pytest.approx(1)


def test_long_prompt_warns_where_it_is_truncated(tiny, caplog):
    longest = "the snow " * 5 + "at"
    expected = tiny(longest)
    assert not caplog.text
    assert tiny(f"{longest} dusk").tobytes() == expected.tobytes()
    assert "12 tokens, past the limit of 11: cut at 'dusk'" in caplog.text


@pytest.mark.parametrize("prompt", ["", " \n", "港口的黄昏", "...", None])
def test_prompt_without_words_is_refused(tiny, prompt):
    with pytest.raises(SfumatoError, match=r"must say what|no word"):
        tiny(prompt)


def test_batch_refuses_a_bare_string(tiny):
    with pytest.raises(SfumatoError, match="must be a list"):
        tiny.batch("snow")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({name: value}, name) for name, value in {"steps": 0, "guidance": -1, "seed": 2**32, "quality": "x"}.items()],
        *[({"size": size}, "size") for size in (255, (256, 2049), "wide", "512x", (1, 2, 3), 512.5, "-300x300")],
        *[({"aspect": aspect}, "aspect") for aspect in (0, "9:1", "1:0", "1:2:3", "wide", float("nan"), (3, 2))],
        ({"size": "512x512", "aspect": 2}, "omit aspect"),
        ({"eta": 1, "sampler": "dpm++"}, "eta"),
        ({"negative": "snow"}, "negative_prompt"),
        ({"negative_prompt": "snow", "guidance": 1}, "guidance above 1"),
        ({"strength": 0.5}, "strength requires an image"),
        ({"image": GREY, "strength": 1.5}, "strength"),
        ({"mask": WHITE}, "mask requires an image"),
        ({"image": GREY, "mask": WHITE.resize((32, 31))}, "32x32, got 32x31"),
        ({"image": GREY, "mask": Image.new("L", (32, 32))}, "selects nothing"),
        ({"image": GREY, "mask": WHITE, "size": 512}, "omit size"),
        ({"generator": torch.Generator(), "seed": 1}, "seed"),
        ({"output_type": "latent"}, "output_type"),
        ({"style": "missing.png"}, "missing.png"),
    ],
)
def test_bad_option_is_named(tiny, options, message):
    with pytest.raises(SfumatoError, match=message):
        tiny(PROMPT, **options)


def test_upscaled_image_downsamples_to_its_source_and_has_finer_detail(cascade, example, mean_absolute_error):
    source = read_image(example).resize((45, 30), Image.BICUBIC)
    upscaled, bicubic = cascade.upscale(source), source.resize((180, 120), Image.BICUBIC)
    assert mean_absolute_error(upscaled.resize(source.size, Image.BICUBIC), source) < 6
    detail, bicubic_detail = (np.abs(np.diff(np.asarray(each, float), 2, 0)).mean() for each in (upscaled, bicubic))
    assert detail > 1.5 * bicubic_detail
    with pytest.raises(SfumatoError, match="at most 256 px"):
        cascade.upscale(example)
