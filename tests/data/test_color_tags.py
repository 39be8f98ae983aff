import pytest
from PIL import Image, ImageDraw

from sfumato.data.captions import CaptionConfig, generate_caption_variants
from sfumato.data.color_tags import detect_colors, format_color_tags
from sfumato.media.tensors import to_tensor


def tag_image(image):
    return format_color_tags(detect_colors(to_tensor(image))[0].tolist())


@pytest.mark.parametrize(
    ("css_name", "expected"),
    [
        ("crimson", "red"),
        ("firebrick", "red"),
        ("darkorange", "orange"),
        ("gold", "yellow"),
        ("forestgreen", "green"),
        ("royalblue", "blue"),
        ("navy", "blue"),
        ("rebeccapurple", "purple"),
        ("pink", "pink"),
        ("ivory", "white"),
        ("saddlebrown", ""),
        ("tan", ""),
        ("gray", ""),
        ("black", ""),
    ],
)
def test_css_colors_get_their_basic_name(css_name, expected):
    assert tag_image(Image.new("RGB", (64, 40), css_name))["color_tags"] == expected


@pytest.mark.parametrize(("corner", "expected"), [((35, 35), "blue"), ((0, 0), "")])
def test_a_small_region_counts_only_near_the_center(corner, expected):
    image = Image.new("RGB", (100, 100), "saddlebrown")
    ImageDraw.Draw(image).rectangle((*corner, corner[0] + 29, corner[1] + 29), "royalblue")
    assert tag_image(image)["color_tags"] == expected


@pytest.mark.parametrize(
    ("css_name", "expected"), [("black", "monochrome;dark"), ("lavender", "pale"), ("goldenrod", "golden")]
)
def test_tones_describe_the_whole_image(css_name, expected):
    assert tag_image(Image.new("RGB", (64, 40), css_name))["tone_tags"] == expected


def test_a_color_precedes_a_noun_phrase_or_follows_the_subject():
    record = {"text": "untitled", "title": "an urn of roses", "color_tags": "blue"}
    variants = " | ".join(generate_caption_variants(record, CaptionConfig(variant_count=100)))
    for expected in ("a blue urn of roses", "an urn of blue roses", "an urn of roses in blue"):
        assert expected in variants
    for unexpected in ("an blue", "blue of", "blue an"):
        assert unexpected not in variants


def test_color_tags_from_metadata_are_literal_text():
    record = {"text": "untitled", "title": "an urn", "color_tags": "red (dark;"}
    assert "a red (dark urn" in " | ".join(generate_caption_variants(record, CaptionConfig(variant_count=100)))
