import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

from sfumato.media.animation import is_animation, read_animation, write_animation

DURATIONS_MS = [40, 300, 120]
FAST_OPTIONS = {"steps": 0, "brush": 8}


@pytest.fixture
def frames(make_image):
    return [make_image(seed, (48, 32)) for seed in range(3)]


def save_frames(path, frames, **options):
    frames[0].save(path, save_all=True, append_images=frames[1:], **options)
    return path


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png", ".avif"])
def test_every_frame_is_painted_with_its_timing(stylizer, frames, mean_absolute_error, tmp_path, suffix):
    source = save_frames(tmp_path / f"a{suffix}", frames, duration=DURATIONS_MS, loop=0)
    (outcome,) = stylizer.files(source, "monet", tmp_path, **FAST_OPTIONS)
    assert (outcome.problem, outcome.target.suffix) == (None, suffix)
    with Image.open(outcome.target) as image:
        actual = [frame.convert("RGB") for frame in ImageSequence.Iterator(image)]
    assert [frame.info["duration"] for frame in actual] == DURATIONS_MS
    expected = stylizer.batch(frames, "monet", **FAST_OPTIONS)
    assert [np.argmin([mean_absolute_error(frame, each) for each in expected]) for frame in actual] == [0, 1, 2]
    assert stylizer.files(source, "monet", tmp_path, **FAST_OPTIONS)[0].status == "kept"


def test_pages_keep_their_sizes_and_need_a_format_that_holds_them(stylizer, make_image, tmp_path):
    source = save_frames(tmp_path / "a.tif", [make_image(0, (48, 32)), make_image(1, (32, 40))])
    (outcome,) = stylizer.files(source, "monet", tmp_path, **FAST_OPTIONS)
    with tifffile.TiffFile(outcome.target) as file:
        assert [page.shape for page in file.pages] == [(32, 48, 3), (40, 32, 3)]
    assert stylizer.files(source, "monet", tmp_path, **FAST_OPTIONS)[0].status == "kept"
    for name in ("b.jpg", "b.gif"):
        assert ".tif" in stylizer.files(source, "monet", tmp_path / name, **FAST_OPTIONS)[0].problem


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
@pytest.mark.parametrize(("gif_options", "play_count"), [({}, 1), ({"loop": 2}, 3), ({"loop": 0}, 0)])
def test_transparency_and_the_play_count_survive(tmp_path, suffix, gif_options, play_count):
    frames = [Image.new("RGBA", (12, 4)) for _ in range(3)]
    for index, frame in enumerate(frames):
        frame.paste("red", (4 * index, 0, 4 * index + 4, 4))
    source = save_frames(tmp_path / "a.gif", frames, duration=50, disposal=2, **gif_options)
    write_animation(read_animation(source), tmp_path / f"b{suffix}", False)
    actual = read_animation(tmp_path / f"b{suffix}")
    assert actual.play_count == play_count
    assert [frame.getchannel("A").tobytes() for frame in actual.frames] == [x.getchannel("A").tobytes() for x in frames]


def test_thumbnails_and_depth_maps_are_not_frames(frames, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(np.asarray(frames[0]))
        writer.write(np.asarray(frames[0].reduce(4)), subfiletype=1)
    assert not is_animation(tmp_path / "a.tif")
    assert not is_animation(save_frames(tmp_path / "a.jpg", frames, format="MPO"))
