import numpy as np
import pytest
from PIL import Image

from sfumato import Layer, SfumatoError, blend_grid, guidance_grid, steps_grid

QUICK = {"brush": 5, "size": 96}


@pytest.fixture
def same(stylizer, make_image, mean_absolute_error):
    """Whether a sheet of this shape has, in a cell, the image that these settings give alone."""

    def check(sheet, rows, row, column, style, **options):
        left, top = 100 * column, sheet.height // rows * row
        return (
            mean_absolute_error(
                sheet.crop((left, top, left + 96, top + 64)), stylizer(make_image(), style, **QUICK, **options)
            )
            == 0
        )

    return check


def test_the_guidance_grid_has_content_down_and_style_across(stylizer, make_image, same):
    sheet = guidance_grid(stylizer, make_image(), "monet", (0.5, 2), (1, 3, 5), **QUICK)
    assert same(sheet, 2, 1, 0, "monet", content_scale=2, style_scale=1)
    assert same(sheet, 2, 0, 2, "monet", content_scale=0.5, style_scale=5)
    labels = [np.asarray(sheet.crop((x, 64, x + 96, sheet.height // 2))) for x in (0, 100)]
    assert labels[0].min() < 100
    assert (labels[0] != labels[1]).any()


def test_a_blend_grid_has_its_styles_in_the_corners(stylizer, make_image, same):
    names = ["monet", "klee", "ink", "marc"]
    sheet = blend_grid(stylizer, make_image(), names, 3, **QUICK)
    assert all(same(sheet, 3, index // 2 * 2, index % 2 * 2, name) for index, name in enumerate(names))
    assert same(sheet, 3, 1, 1, names)
    assert same(blend_grid(stylizer, make_image(), names[:2], **QUICK), 1, 0, 1, [Layer("monet", 3), "klee"])
    with pytest.raises(SfumatoError, match="two or four"):
        blend_grid(stylizer, make_image(), names[:3])


def test_the_steps_grid(stylizer, make_image, same):
    assert same(steps_grid(stylizer, make_image(), "monet", (1, 3), **QUICK), 1, 0, 1, "monet", steps=3)


def test_the_command_makes_the_apis_sheet_and_refuses_what_does_not_belong(
    cli, stylizer, make_image, mean_absolute_error
):
    make_image().save("a.png")
    command = ["grid", "steps", "a.png", "--style", "monet", "--brush", 5, "--size", 96, "--device", "cpu"]
    assert cli(*command, "--counts", "1, 2").out == "a-steps-monet.png\n"
    assert (
        mean_absolute_error(
            Image.open("a-steps-monet.png"), steps_grid(stylizer, make_image(), "monet", (1, 2), **QUICK)
        )
        == 0
    )
    for extra, cause in (
        ("--counts=1,x", "whole numbers"),
        ("--count=3", "does not belong"),
        ("--steps=2", "varies steps"),
    ):
        assert cause in cli(*command, extra, "--overwrite").err
