"""The nodes, loaded as docs/comfyui.md says and called through ComfyUI's documented interface."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sfumato import SfumatoError


@pytest.fixture
def run_node(monkeypatch, tmp_path):
    """Return a function that calls a node with its widgets' defaults. Its attribute `progress` lists the updates."""
    manual = (Path(__file__).parents[2] / "docs" / "comfyui.md").read_text("utf-8")
    (path := tmp_path / "sfumato_nodes.py").write_text(re.search(r'echo "(.*)" >', manual)[1])
    module, progress = runpy.run_path(str(path)), []
    assert module["NODE_CLASS_MAPPINGS"].keys() == module["NODE_DISPLAY_NAME_MAPPINGS"].keys()
    stub = SimpleNamespace(
        get_torch_device=lambda: torch.device("cpu"),
        ProgressBar=lambda total: SimpleNamespace(update=lambda value: progress.append(value / total)),
    )
    for name in ("comfy", "comfy.model_management", "comfy.utils"):
        monkeypatch.setitem(sys.modules, name, stub)

    @torch.inference_mode()
    def run_node(name, **inputs):
        node_class = module["NODE_CLASS_MAPPINGS"][name]
        schema = node_class.INPUT_TYPES()
        assert inputs.keys() <= schema["required"].keys() | schema["optional"].keys()
        for key, (kind, *options) in schema["required"].items():
            if key not in inputs:
                inputs[key] = kind[0] if isinstance(kind, list) else options[0]["default"]
            if kind in ("INT", "FLOAT"):
                assert options[0]["min"] <= inputs[key] <= options[0]["max"]
        (output,) = getattr(node_class(), node_class.FUNCTION)(**inputs)
        assert (node_class.RETURN_TYPES, output.dtype, output.ndim) == (("IMAGE",), torch.float32, 4)
        return output

    run_node.progress = progress
    return run_node


def stack_images(*images):
    return torch.tensor(np.stack(images) / 255, dtype=torch.float32)


def test_stylize_node_matches_the_python_api(run_node, stylizer, make_image):
    photos, painting = [make_image(0), make_image(1)], make_image(2)
    actual = run_node(
        "SfumatoStylize", image=stack_images(*photos), style_image=stack_images(painting), seed=3, brush=4
    )
    torch.testing.assert_close(actual, stack_images(*stylizer.batch(photos, painting, seed=3, brush=4)))
    assert sum(run_node.progress) == pytest.approx(1)


def test_stylize_node_applies_one_mask_to_each_image(run_node, make_image):
    images, masks = stack_images(make_image(0), make_image(1)), torch.zeros(2, 16, 24)
    masks[0, :, :8] = masks[1, :, 16:] = 1
    changed = (run_node("SfumatoStylize", image=images, mask=masks, style="ink", brush=4) - images).abs() > 1e-6
    assert [[bool(each[:, :24].any()), bool(each[:, 72:].any())] for each in changed] == [[True, False], [False, True]]
    with pytest.raises(SfumatoError, match=r"must be 1 or 2.*got 3"):
        run_node("SfumatoStylize", image=images, mask=torch.ones(3, 16, 24))


def test_paint_node_matches_the_python_api(run_node, painter):
    actual = run_node("SfumatoPaint", prompt="a ship", negative_prompt="sails", width=320, height=256, seed=5)
    torch.testing.assert_close(
        actual, stack_images(painter("a ship", negative_prompt="sails", size=(320, 256), seed=5))
    )


def test_paint_node_repaints_only_the_mask(run_node, make_image):
    image, mask = stack_images(make_image()), torch.zeros(64, 96)
    mask[:, :48] = 1
    actual = run_node("SfumatoPaint", image=image, mask=mask, strength=0.3)
    torch.testing.assert_close(actual[:, :, 48:], image[:, :, 48:])
    assert (actual - image)[:, :, :48].abs().mean() > 0.01
    with pytest.raises(SfumatoError, match="mask requires an image"):
        run_node("SfumatoPaint", mask=mask)
