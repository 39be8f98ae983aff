import itertools
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from sfumato import Layer
from sfumato.evaluation.flicker import compute_warping_error
from sfumato.media.reading import read_image
from sfumato.media.video import open_video, read_comment
from sfumato.ops.keyframe_propagation import KEY_FRAME_INTERVAL
from sfumato.pipelines.style_transfer import StyleTransfer
from sfumato.pipelines.video import paint_frames

FAST_OPTIONS = {"steps": 2, "brush": 3}
TIMESTAMPS_MS = [0, 40, 80, 200, 240, 250, 400, 440, 480]


@pytest.fixture(scope="module")
def scene(example):
    return read_image(example.with_name("coffee.jpg")).reduce(2)


@pytest.fixture(scope="module")
def transfer(stylizer):
    return stylizer.prepare("van-gogh", **FAST_OPTIONS)


def to_arrays(images):
    return [np.asarray(image) for image in images]


def encode_video(path, image, codec="libx264", audio_codec="aac", rotation=0, times=TIMESTAMPS_MS):
    with av.open(str(path), "w") as output:
        output.metadata["location"] = "+48.8577+002.2950/"
        video, audio = (
            output.add_stream(codec, 25),
            output.add_stream(audio_codec, 48000, layout="5.1(side)" if audio_codec == "ac3" else "mono"),
        )
        encoder = video.codec_context
        encoder.width, encoder.height = image.size
        encoder.pix_fmt = "yuv444p" if codec == "libx264" else "yuv420p"
        encoder.time_base = Fraction(1, 1000 if codec == "libx264" else 25)
        if rotation:
            video.set_display_rotation(rotation)
        for time in times:
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            output.mux(video.encode(frame))
        tone = av.AudioFrame.from_ndarray(np.sin(np.arange(24000, dtype=np.float32) / 10)[None] / 2, "fltp", "mono")
        tone.sample_rate, tone.pts = 48000, 0
        output.mux([*video.encode(), *audio.encode(tone), *audio.encode()])
    return path


def decode_frames(path, kind):
    with av.open(str(path)) as container:
        return list(container.decode(**{kind: 0}))


def test_a_still_scene_with_sensor_noise_neither_flickers_nor_drifts(transfer, scene, mean_absolute_error):
    noise, still = np.random.default_rng(0), np.asarray(scene.crop((60, 20, 220, 180)))
    frames = (
        Image.fromarray((still + noise.normal(0, 3, still.shape)).clip(0, 255).astype(np.uint8)) for _ in range(60)
    )
    first, *later = paint_frames(transfer, frames)
    assert max(mean_absolute_error(first, each) for each in later) < 0.1


def test_on_a_pan_the_strokes_move_with_the_scene(transfer, scene, mean_absolute_error):
    frames = [scene.crop((3 * step, 20, 160 + 3 * step, 180)) for step in range(14)]
    actual, independent = list(paint_frames(transfer, frames)), [*map(transfer, frames)]
    followed, unrelated = (
        mean_absolute_error(each[0].crop((39, 0, 160, 160)), each[13].crop((0, 0, 121, 160)))
        for each in (actual, independent)
    )
    assert followed < 0.5 * unrelated
    assert compute_warping_error(to_arrays(frames), to_arrays(actual)) < 0.5 * compute_warping_error(
        to_arrays(frames), to_arrays(independent)
    )


def test_the_noise_follows_the_camera(transfer, scene, monkeypatch):
    """Otherwise each strip that comes into view would get the same strokes."""
    offsets, paint = [], StyleTransfer.paint
    monkeypatch.setattr(
        StyleTransfer, "paint", lambda self, x, noise_offset: offsets.append(noise_offset) or paint(self, x)
    )
    list(paint_frames(transfer, [scene.crop((3 * step, step, 160 + 3 * step, 160 + step)) for step in range(13)]))
    assert np.array(offsets) == pytest.approx(np.array([(0, 0), (-6, -18), (-12, -36)]), abs=1)


def test_nothing_of_one_shot_shows_in_the_next(transfer, scene, example, mean_absolute_error):
    shots = [scene.crop((60, 20, 220, 180)), read_image(example).resize((160, 160))]
    painted, independent = list(paint_frames(transfer, [shots[0]] * 3 + [shots[1]] * 5)), [*map(transfer, shots)]
    assert max(
        mean_absolute_error(each, independent[index >= 3]) for index, each in enumerate(painted)
    ) < 0.2 * mean_absolute_error(*independent)


def test_frames_are_streamed(transfer, scene):
    counter = itertools.count()
    stream = paint_frames(transfer, (scene for _ in counter))
    assert len(list(itertools.islice(stream, 20))) == 20
    assert next(counter) <= 20 + KEY_FRAME_INTERVAL


def test_flicker_has_its_closed_form(scene):
    frames = to_arrays(scene.crop((2 * step, 20, 160 + 2 * step, 180)) for step in range(3))
    blinking = [each // 2 + 20 * (index % 2) for index, each in enumerate(frames)]
    assert compute_warping_error(frames, frames) < 1
    assert compute_warping_error(frames, blinking) == pytest.approx(20, abs=0.5)


def test_a_phone_video_keeps_its_audio_times_rotation_and_odd_size(stylizer, tmp_path, scene, mean_absolute_error):
    source, mask = encode_video(tmp_path / "a.mov", scene.resize((97, 65)), rotation=-90), Image.new("L", (2, 8))
    mask.paste(255, (0, 0, 2, 3))
    (outcome,) = stylizer.files(source, Layer("monet", mask=mask), tmp_path, **FAST_OPTIONS)
    assert (outcome.problem, outcome.target.name) == (None, "a-painted-monet.mov")
    frames = decode_frames(outcome.target, "video")
    assert [round(1000 * frame.time) for frame in frames] == TIMESTAMPS_MS
    assert {(frame.width, frame.height, frame.rotation) for frame in frames} == {(65, 97, 0)}
    upright = scene.resize((97, 65)).rotate(-90, expand=True)
    unmasked, masked = (
        mean_absolute_error(frames[-1].to_image().crop(box), upright.crop(box))
        for box in ((0, 60, 65, 97), (0, 0, 65, 20))
    )
    assert unmasked < 5 < 15 < masked
    actual, expected = (
        [(each.time, each.to_ndarray().tobytes()) for each in decode_frames(path, "audio")]
        for path in (outcome.target, source)
    )
    assert actual == expected
    assert b"48.8577" in source.read_bytes()
    assert b"48.8577" not in outcome.target.read_bytes()
    assert stylizer.files(source, Layer("monet", mask=mask), tmp_path, **FAST_OPTIONS)[0].status == "kept"


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm"])
def test_a_resized_video_has_even_sides_and_is_not_painted_twice(cli, scene, suffix):
    encode_video("a.avi", scene.resize((64, 36)), "mpeg4", "pcm_s16le", times=[0, 40])
    command = ["stylize", "a.avi", "--style", "monet", "--steps", 0, "--brush", 8, "--size", 80, "-o", f"b.{suffix}"]
    assert cli(*command).status == 0
    frames = decode_frames(f"b.{suffix}", "video")
    assert [(frame.width, frame.height, frame.format.name) for frame in frames] == [(80, 44, "yuv420p")] * 2
    modified = Path(f"b.{suffix}").stat().st_mtime_ns
    assert (cli(*command).status, Path(f"b.{suffix}").stat().st_mtime_ns) == (0, modified)


def test_a_camcorders_surround_audio_reaches_webm(stylizer, tmp_path, scene):
    source = encode_video(tmp_path / "a.mts", scene.resize((64, 48)), audio_codec="ac3")
    assert stylizer.files(source, "monet", tmp_path / "a.webm", steps=0, brush=8)[0].problem is None
    assert decode_frames(tmp_path / "a.webm", "audio")[0].layout.nb_channels == 6


def test_a_bad_video_is_one_line_and_leaves_nothing(cli, scene):
    data = encode_video(Path("good.mp4"), scene).read_bytes()
    Path("cut.mp4").write_bytes(data[: len(data) // 2])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    for arguments, cause in (
        (["cut.mp4"], "cut.mp4"),
        (["list.mp4"], "list.mp4"),
        (["good.mp4", "-o", "a.png"], ".webm"),
    ):
        result = cli("stylize", *arguments, "--style", "monet", "--steps", 0)
        assert (result.status, cause in result.err, result.err.count("\n")) == (1, True, 1)
    assert len(list(Path().iterdir())) == 3


def test_metadata_that_is_not_utf8_does_no_harm(scene, tmp_path):
    path = encode_video(tmp_path / "a.mkv", scene, times=[0])
    assert b"+48.8577" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"+48.8577", "Besan\xe7on".encode("latin-1")))
    assert read_comment(path) == ""
    with open_video(path) as video:
        assert len(list(video.read_frames())) == 1
