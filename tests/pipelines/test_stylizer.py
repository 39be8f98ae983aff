import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from sfumato import Layer, SfumatoError, Stylizer
from sfumato.device import Runtime
from sfumato.media.reading import read_image

LEFT, RIGHT = (0, 0, 110, 192), (180, 0, 288, 192)


@pytest.fixture(scope="module")
def photo(example):
    return read_image(example).resize((288, 192))


@pytest.fixture(scope="module")
def paint(stylizer, photo):
    """Paints `photo` on a small canvas."""
    return lambda style="van-gogh", model=stylizer, **options: model(photo, style, **{"brush": 2.2} | options)


@pytest.fixture(scope="module")
def painting(paint):
    return paint()


@pytest.fixture(scope="module")
def right_mask():
    mask = Image.new("L", (20, 10))
    mask.paste(255, (10, 0, 20, 10))
    return mask


def compute_mean_color(image):
    return np.mean(image, (0, 1))


def get_palette_mean(stylizer, name):
    return (stylizer.encode_style(name).palette.mean.numpy() + 1) * 127.5


def compute_correlation(first, second, factor):
    return np.corrcoef(*(np.asarray(image.convert("L").reduce(factor)).ravel() for image in (first, second)))[0, 1]


@pytest.mark.parametrize("steps", [1, 4])
def test_the_subject_stays_and_the_palette_moves_to_the_paintings(stylizer, paint, photo, steps):
    actual, expected_mean = paint(steps=steps), get_palette_mean(stylizer, "van-gogh")
    assert compute_correlation(photo, actual, 8) > 0.6
    before, after = (np.linalg.norm(compute_mean_color(image) - expected_mean) for image in (photo, actual))
    assert after < 0.6 * before


def test_the_seed_decides_the_strokes(paint, painting, mean_absolute_error):
    assert mean_absolute_error(paint(seed=0), painting) == 0
    assert mean_absolute_error(paint(seed=1), painting) > 2


def test_zero_steps_transfer_only_the_colours(stylizer, paint, photo):
    actual = paint(steps=0)
    assert compute_correlation(photo, actual, 1) > 0.9
    assert compute_mean_color(actual) == pytest.approx(get_palette_mean(stylizer, "van-gogh"), abs=3)


def test_a_batch_gives_the_same_images(stylizer, photo, painting, make_image, mean_absolute_error):
    first, second = stylizer.batch([make_image(size=(20, 50)), photo], "van-gogh", brush=2.2)
    assert first.size == (20, 50)
    assert mean_absolute_error(second, painting) == 0
    with pytest.raises(SfumatoError, match="takes a list"):
        stylizer.batch("dad.jpg", "van-gogh")


def test_arrays_tensors_and_bytes_go_in_and_out(stylizer, photo, painting):
    array, fractions = np.asarray(photo), []
    actual = stylizer(torch.tensor(array).permute(2, 0, 1) / 255, "van-gogh", brush=2.2, output_type="np")
    np.testing.assert_allclose(255 * actual, np.asarray(painting), atol=0.01)
    png = stylizer(array, "van-gogh", brush=2.2, output_type="bytes", callback=fractions.append)
    assert np.array_equal(read_image(png), painting)
    assert sum(fractions) == pytest.approx(1)


def test_a_generator_supplies_the_seed(paint, mean_absolute_error):
    generator = torch.Generator().manual_seed(5)
    first, second = (paint(generator=generator, brush=8) for _ in range(2))
    assert mean_absolute_error(paint(generator=generator.manual_seed(5), brush=8), first) == 0
    assert mean_absolute_error(first, second) > 0.5
    with pytest.raises(SfumatoError, match="excludes seed"):
        paint(generator=generator, seed=1)


def test_bfloat16_gives_nearly_the_same_image(stylizer, paint, mean_absolute_error):
    models = (
        Stylizer(stylizer.model, Runtime(torch.device("cpu"), dtype)) for dtype in (torch.float32, torch.bfloat16)
    )
    assert 0 < mean_absolute_error(*(paint("monet", model, brush=8) for model in models)) < 3


def test_the_metadata_repeats_the_image(stylizer, photo, paint, mean_absolute_error):
    layers = [Layer("monet", np.float32(2)), "klee"]
    expected = paint(
        layers, seed=np.int64(9), steps=2, sampler="ancestral", detail=0.2, size=200, strength=0.7, brush=4
    )
    metadata = json.loads(expected.info["sfumato"])
    assert metadata.pop("version") and metadata.pop("model") == stylizer.name
    actual = stylizer(photo, [Layer(**layer) for layer in metadata.pop("styles")], **metadata)
    assert mean_absolute_error(actual, expected) == 0
    assert actual.size == (200, 133)


@pytest.mark.parametrize(("size", "brush"), [((1, 1), 4), ((1, 3000), 4), ((37, 23), 4), ((601, 449), 1)])
def test_the_output_has_the_inputs_size(stylizer, make_image, size, brush):
    assert stylizer(make_image(size=size), "monet", brush=brush).size == size


def test_alpha_and_dpi_are_kept_and_hidden_pixels_have_no_effect(stylizer, make_image, mean_absolute_error):
    alpha = Image.new("L", (96, 64), 200)
    alpha.paste(0, (0, 0, 40, 64))
    first, second = make_image(), make_image()
    second.paste("red", (0, 0, 40, 64))
    for image in (first, second):
        image.putalpha(alpha)
        image.info["dpi"] = (240, 240)
    actual, expected = stylizer.batch([first, second], "monet", brush=4)
    assert mean_absolute_error(actual.getchannel("A"), alpha) == 0
    assert actual.info["dpi"] == (240, 240)
    assert mean_absolute_error(actual, expected) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["tiny", "soft", "blurred", "flat", "grey"])
def test_an_unusual_style_gives_an_image_in_its_palette(paint, make_image, kind):
    noise = np.random.default_rng(0).uniform(-40, 40, (16, 16, 1))
    style = {
        "tiny": make_image(3, (64, 48)),
        "soft": Image.fromarray((np.array([155, 112, 90]) + noise).astype(np.uint8)).resize((256, 256)),
        "blurred": make_image(3, (400, 300)).filter(ImageFilter.GaussianBlur(20)),
        "flat": Image.new("RGB", (40, 40), (40, 60, 200)),
        "grey": make_image(3, (400, 300)).convert("L").convert("RGB"),
    }[kind]
    actual = paint(style)
    assert compute_mean_color(actual) == pytest.approx(compute_mean_color(style), abs=30)
    assert (np.std(actual, (0, 1)) < 1.5 * np.std(style, (0, 1)) + 15).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("style_scale", (0, 0.5, 1, 2, 4, 8)),
        ("content_scale", (4, 2, 1, 0.5, 0.25)),
        ("detail", (1, 0.7, 0.4, 0)),
        ("strength", (0, 0.25, 0.5, 0.75, 1)),
    ],
)
def test_each_control_leads_steadily_away_from_the_photo(paint, mean_absolute_error, name, values):
    first, *others = (paint(**{name: value}) for value in values)
    distances = [mean_absolute_error(first, image) for image in others]
    assert distances[0] > 0.5
    assert distances == sorted(set(distances))


def test_strength_zero_is_the_photo(paint, photo, mean_absolute_error):
    assert mean_absolute_error(paint(strength=0), photo) == 0


def test_a_detail_mask_raises_detail_only_where_it_is_white(paint, right_mask, mean_absolute_error):
    actual, loose, detailed = paint(detail=0.1, detail_mask=right_mask), paint(detail=0.1), paint(detail=1)
    assert mean_absolute_error(actual.crop(LEFT), loose.crop(LEFT)) == 0
    assert mean_absolute_error(actual.crop(RIGHT), detailed.crop(RIGHT)) == 0
    assert mean_absolute_error(actual.crop(RIGHT), loose.crop(RIGHT)) > 2


def test_a_built_in_style_is_cropped_in_its_latents(stylizer):
    style = stylizer.encode_style("monet")
    latents, cropped = style.tensors["latents"], style.crop((0, 0, 1, 0.5)).tensors["latents"]
    assert cropped.shape[1] == pytest.approx(latents.shape[1] / 2, abs=1)
    assert torch.equal(cropped, latents[:, : cropped.shape[1]])


@pytest.mark.parametrize("options", [{}, {"steps": 0}, {"steps": 2}, {"style_scale": 0.5}, {"size": 300}])
def test_progress_sums_to_one(random_stylizer, paint, options):
    fractions = []
    paint("monet", random_stylizer, callback=fractions.append, brush=8, **options)
    assert sum(fractions) == pytest.approx(1)


def test_a_crop_leaves_out_a_frame(paint, make_image, mean_absolute_error):
    framed = Image.new("RGB", (192, 128), "gold")
    framed.paste(make_image(3), (48, 32))
    assert mean_absolute_error(paint(Layer(framed, crop=(0.25, 0.25, 0.75, 0.75))), paint(make_image(3))) == 0


def test_a_blend_of_one_style_with_itself_is_that_style(paint, painting, mean_absolute_error):
    assert mean_absolute_error(paint([Layer("van-gogh", 3), Layer("van-gogh"), Layer("monet", 0)]), painting) < 0.5


def test_a_blend_leans_to_its_heavier_style(paint, painting, mean_absolute_error):
    heavy, light = (paint([Layer("van-gogh", weight), "klee"]) for weight in (3, 1 / 3))
    assert mean_absolute_error(heavy, painting) < 0.6 * mean_absolute_error(light, painting)


def test_a_lone_styles_weight_points_to_strength(paint):
    with pytest.raises(SfumatoError, match="--strength"):
        paint(Layer("monet", 0.5))


def test_pixels_that_no_mask_covers_stay(paint, photo, right_mask, mean_absolute_error):
    actual = paint(Layer("klee", mask=right_mask))
    assert mean_absolute_error(actual.crop(LEFT), photo.crop(LEFT)) == 0
    assert mean_absolute_error(actual.crop(RIGHT), photo.crop(RIGHT)) > 10


def test_a_masked_style_lies_over_an_unmasked_one(paint, right_mask, random_stylizer, mean_absolute_error):
    left_mask = right_mask.transpose(Image.FLIP_LEFT_RIGHT)
    actual = paint([Layer("van-gogh", 5), Layer("klee", mask=right_mask)])
    assert mean_absolute_error(actual, paint([Layer("van-gogh", mask=left_mask), Layer("klee", mask=right_mask)])) < 0.5
    blend = paint(["van-gogh", Layer("klee", mask=right_mask)], random_stylizer)
    for box, name in (((0, 0, 60, 192), "van-gogh"), ((230, 0, 288, 192), "klee")):
        assert mean_absolute_error(blend.crop(box), paint(name, random_stylizer).crop(box)) < 0.05


def test_keep_color_keeps_the_chroma(paint, photo, painting, mean_absolute_error):
    kept, changed, original = (
        np.asarray(image.convert("YCbCr"))[..., 1:] for image in (paint(keep_color=True), painting, photo)
    )
    assert mean_absolute_error(kept, original) < 2 < mean_absolute_error(changed, original)


@pytest.mark.parametrize(
    "options",
    [{"steps": -1}, {"detail": 2}, {"style_scale": float("nan")}, {"seed": -1}, {"strength": 1.5}, {"stepz": 1}],
)
def test_an_invalid_option_is_named(paint, options):
    with pytest.raises(SfumatoError, match=next(iter(options))):
        paint(**options)


@pytest.mark.parametrize(
    ("options", "is_one_step"),
    [({"sampler": "ddim", "content_scale": 0.25}, True), ({"eta": 0.5}, False), ({"content_scale": 0}, False)],
)
def test_an_option_that_needs_the_sampler_gets_several_steps(stylizer, options, is_one_step):
    assert (stylizer.check(**options).steps == 1) == is_one_step


def test_self_stands_for_each_photo(stylizer, make_image, mean_absolute_error):
    photos = [make_image(seed, (128, 128)) for seed in range(2)]
    for photo, actual in zip(photos, stylizer.batch(photos, ["self", "monet"], brush=4), strict=True):
        assert mean_absolute_error(actual, stylizer(photo, [photo, "monet"], brush=4)) == 0


def test_a_preview_has_the_paintings_colours_and_random_shapes(stylizer, mean_absolute_error):
    first, second = (stylizer.preview("kirchner", size=192, brush=2.6, seed=seed, steps=3) for seed in range(2))
    assert compute_mean_color(first) == pytest.approx(get_palette_mean(stylizer, "kirchner"), abs=25)
    assert mean_absolute_error(first.reduce(4), second.reduce(4)) > 10


def test_the_fingerprint_follows_what_decides_the_image(stylizer, multi_step_stylizer, make_image, right_mask):
    transfers = [
        stylizer.prepare("monet"),
        multi_step_stylizer.prepare("monet"),
        stylizer.prepare("klee"),
        stylizer.prepare(make_image(0)),
        stylizer.prepare(make_image(1)),
        stylizer.prepare(Layer("monet", crop=(0, 0, 0.5, 1))),
        stylizer.prepare(Layer("monet", mask=right_mask)),
        stylizer.prepare("monet", detail_mask=right_mask),
        stylizer.prepare("monet", seed=1),
    ]
    assert len({transfer.fingerprint for transfer in transfers}) == len(transfers)
    assert stylizer.prepare(make_image(0)).fingerprint == transfers[3].fingerprint
