"""Videos are read and rewritten without a model."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from sfumato import SfumatoError
from sfumato.media.video import open_video
from sfumato.media.video_writing import write_video


def encode_video(path, frames, codec="libx264", audio_codec=None, start_seconds=0, options=None, **settings):
    """Write RGB(A) arrays or video frames at 10 frames a second, with a tone of the same duration."""
    frames = [
        av.VideoFrame.from_ndarray(x, "rgba" if x.shape[2] == 4 else "rgb24") if isinstance(x, np.ndarray) else x
        for x in frames
    ]
    with av.open(str(path), "w") as output:
        video = output.add_stream(codec, 10, options, width=frames[0].width, height=frames[0].height)
        for name, value in settings.items():
            setattr(video.codec_context, name, value)
        audio = audio_codec and output.add_stream(audio_codec, 48000, layout="mono", bit_rate=64000)
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = 10 * start_seconds + index, Fraction(1, 10)
            output.mux(video.encode(frame))
        output.mux(video.encode())
        if audio:
            samples = np.sin(np.arange(4800 * len(frames), dtype=np.float32) / 10)[None] / 2
            tone = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            tone.sample_rate, tone.pts, tone.time_base = 48000, 48000 * start_seconds, Fraction(1, 48000)
            output.mux([*audio.encode(tone), *audio.encode()])
    return path


def make_frames(count, color=(90, 120, 150)):
    return [np.full((48, 64, len(color)), color, np.uint8)] * count


def read_arrays(path):
    with open_video(path) as video:
        return [np.asarray(frame.image).astype(int) for frame in video.read_frames()]


def rewrite_video(source, suffix):
    with open_video(source) as video:
        write_video(video, video.read_frames(), target := source.with_name(f"output{suffix}"), "{}", False)
    return target


def measure_audio_seconds(path):
    with av.open(str(path)) as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))


def make_yuv_frame(rgb, size, red_weight, blue_weight):
    """The limited-range Y'CbCr equations of ITU-T H.273."""
    red, _, blue = rgb = np.array(rgb) / 255
    luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    values = 16 + 219 * luma, 128 + 112 * (blue - luma) / (1 - blue_weight), 128 + 112 * (red - luma) / (1 - red_weight)
    return av.VideoFrame.from_ndarray(np.stack([np.full(size[::-1], round(x), np.uint8) for x in values]), "yuv444p")


@pytest.mark.parametrize(("size", "luma_weights"), [((1280, 720), (0.2126, 0.0722)), ((720, 576), (0.299, 0.114))])
def test_untagged_video_is_bt709_if_hd_and_otherwise_bt601(tmp_path, size, luma_weights):
    frame = make_yuv_frame((40, 180, 60), size, *luma_weights)
    path = encode_video(tmp_path / "a.mp4", [frame], pix_fmt="yuv444p")
    assert read_arrays(path)[0][9, 9] == pytest.approx((40, 180, 60), abs=2)


@pytest.mark.parametrize("expected", [(191, 191, 60), (200, 70, 60), (128, 128, 128)])
def test_bt2020_primaries_are_converted(tmp_path, expected):
    bt2087_matrix = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    frame = make_yuv_frame(
        255 * (bt2087_matrix @ (np.array(expected) / 255) ** 2.4) ** (1 / 2.4), (64, 48), 0.2627, 0.0593
    )
    path = encode_video(tmp_path / "a.mp4", [frame], pix_fmt="yuv444p", colorspace=9, color_primaries=9, color_trc=1)
    assert read_arrays(path)[0][9, 9] == pytest.approx(expected, abs=4)


def test_hdr_is_converted(tmp_path):
    """ITU-R BT.2408 puts 18% grey at an HLG signal of 38%, which is 26 nits where white is 203."""
    frames = make_frames(1, (97, 97, 97)) + make_frames(1, (160, 110, 90))
    grey, orange = read_arrays(encode_video(tmp_path / "a.mp4", frames, color_trc=18, color_primaries=9))
    assert grey[9, 9] == pytest.approx([255 * (1.055 * (26 / 203) ** (1 / 2.4) - 0.055)] * 3, abs=2)
    assert orange[9, 9, 0] - orange[9, 9, 1] > 60


@pytest.mark.parametrize(("rotation", "mirror"), [(0, False), (-90, False), (90, False), (180, False), (90, True)])
def test_frames_are_upright(tmp_path, make_image, mean_absolute_error, rotation, mirror):
    with av.open(str(tmp_path / "a.mp4"), "w") as output:
        stream = output.add_stream("libx264", 10, {"crf": "5"}, width=96, height=64, pix_fmt="yuv444p")
        stream.set_display_rotation(rotation, hflip=mirror)
        output.mux([*stream.encode(av.VideoFrame.from_image(make_image())), *stream.encode()])
    expected = make_image().rotate(rotation, expand=True)
    expected = expected.transpose(Image.FLIP_LEFT_RIGHT) if mirror else expected
    assert mean_absolute_error(read_arrays(tmp_path / "a.mp4")[0], expected) < 5


def test_interlaced_video_loses_its_combing_and_no_frame(tmp_path):
    frames = [np.zeros((48, 128, 3), np.uint8) for _ in range(6)]
    for index, frame in enumerate(frames):
        for field in (0, 1):
            frame[field::2, 16 * index + 8 * field :][:, :16] = 255
    path = encode_video(tmp_path / "a.mts", frames, options={"x264-params": "tff=1", "crf": "5"})
    actual = read_arrays(path)
    assert len(actual) == 6
    combing = [np.abs(np.diff(np.array(each, int)[1:-1], axis=1)).mean() for each in (actual, frames)]
    assert combing[0] < 0.1 * combing[1]


@pytest.mark.parametrize("suffix", [".mov", ".mkv", ".webm"])
def test_alpha_is_kept(tmp_path, suffix):
    frames = make_frames(2, (90, 120, 150, 255)) + make_frames(1, (90, 120, 150, 100))
    actual = read_arrays(rewrite_video(encode_video(tmp_path / "a.mov", frames, "qtrle", pix_fmt="argb"), suffix))
    assert np.abs(np.array(actual) - frames).max() <= 5


def test_mp4_refuses_transparency_but_takes_an_opaque_alpha_channel(tmp_path):
    transparent, opaque = (
        encode_video(tmp_path / f"{alpha}.mov", make_frames(2, (9, 9, 9, alpha)), "qtrle", pix_fmt="argb")
        for alpha in (0, 255)
    )
    with pytest.raises(SfumatoError, match=r"transparency.*\.webm"):
        rewrite_video(transparent, ".mp4")
    assert len(read_arrays(rewrite_video(opaque, ".mp4"))) == 2


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_the_output_starts_at_zero(tmp_path, suffix):
    source = encode_video(tmp_path / "a.mts", make_frames(5), audio_codec="ac3", start_seconds=3600)
    with av.open(str(rewrite_video(source, suffix))) as container:
        assert all(abs(stream.start_time * stream.time_base) < 0.02 for stream in container.streams)
        assert container.duration / av.time_base == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm"])
def test_what_an_edit_list_cuts_stays_cut(tmp_path, suffix):
    source = encode_video(tmp_path / "a.mp4", make_frames(18), audio_codec="aac", start_seconds=-1)
    target = rewrite_video(source, suffix)
    assert len(read_arrays(target)) == 8
    assert measure_audio_seconds(target) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
@pytest.mark.parametrize(
    ("name", "codec", "audio_codec"),
    [("a.wmv", "wmv2", "wmav2"), ("a.webm", "libvpx", "libopus"), ("a.avi", "mpeg4", "pcm_s16le")],
)
def test_any_audio_reaches_any_container(tmp_path, name, codec, audio_codec, suffix):
    target = rewrite_video(encode_video(tmp_path / name, make_frames(10), codec, audio_codec), suffix)
    assert len(read_arrays(target)) == 10
    with av.open(str(target)) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]).astype(float)
    assert len(samples) == pytest.approx(48000, abs=4096)
    assert np.abs(np.fft.rfft(samples)).argmax() / len(samples) == pytest.approx(0.1 / (2 * np.pi), rel=0.01)


def test_an_empty_packet_repeats_the_frame(tmp_path):
    """As in Theora, for which PyAV has no encoder."""
    with av.open(str(path := tmp_path / "a.ogv"), "w", "ogg") as output:
        stream = output.add_stream("libvpx", 10, width=64, height=48)
        frame = av.VideoFrame.from_ndarray(make_frames(1)[0], "rgb24")
        output.mux([*stream.encode(frame), *stream.encode()])
    with open_video(path) as video:
        first, flush = video.container.demux(video.stream)
        (empty := av.Packet(0)).pts = first.pts + 1
        video.container = type("Demuxer", (), {"demux": lambda *_: [first, empty, flush]})()
        first_frame, repeated = video.read_frames()
    assert (repeated.timestamp, repeated.image) == (first_frame.timestamp + 1, first_frame.image)
