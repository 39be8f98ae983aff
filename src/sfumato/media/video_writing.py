"""Encodes frames as a video, with the audio and the timestamps of their source."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import atomic_write
from sfumato.media.audio import add_audio_streams
from sfumato.media.formats import VIDEO_OUTPUTS
from sfumato.media.sizes import Size
from sfumato.media.video import TimedFrame, VideoReader, open_video

BT709, LIMITED_RANGE = 1, 1
_ENCODER_OPTIONS = {
    "libx264": {"crf": "18", "preset": "veryfast"},
    "libvpx-vp9": {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6"},
    "prores_ks": {"profile": "4444"},
}


def write_video(source: VideoReader, frames: Iterator[TimedFrame], path: Path, comment: str, overwrite: bool) -> None:
    """Write `frames` atomically, with the audio of `source`. The only metadata is `comment`.

    Raises:
        SfumatoError: `source` is transparent and the container has no alpha, or the write fails.
    """
    video_format = VIDEO_OUTPUTS[path.suffix.lower()]
    codec = video_format.alpha_codec if source.is_transparent else video_format.codec
    if codec is None:
        suffixes = ", ".join(suffix for suffix, entry in VIDEO_OUTPUTS.items() if entry.alpha_codec)
        raise SfumatoError(f"{path}: {path.suffix} cannot hold the transparency of {source.path}; use {suffixes}")
    first, time_base = next(frames), source.stream.time_base
    with (
        atomic_write(path, overwrite) as file,
        open_video(source.path) as audio_source,
        av.open(file, "w", video_format.container) as output,
    ):
        output.metadata["comment"] = comment
        stream = _add_video_stream(output, codec, source, first.image.size)
        audio_packets = add_audio_streams(audio_source, output, video_format)
        audio_packet, durations = next(audio_packets, None), dict[int, int]()

        def encode_frame(frame: Any) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations.pop(packet.pts, 0)
                output.mux(packet)

        for image, timestamp, duration in itertools.chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgba" if image.mode == "RGBA" else "rgb24")
            frame = frame.reformat(
                format=stream.codec_context.pix_fmt, dst_colorspace="ITU709", dst_color_range=LIMITED_RANGE
            )
            frame.pts, frame.time_base, durations[timestamp] = timestamp, time_base, duration
            encode_frame(frame)
            while audio_packet is not None and audio_packet.pts * audio_packet.time_base <= timestamp * time_base:
                output.mux(audio_packet)
                audio_packet = next(audio_packets, None)
        encode_frame(None)
        for packet in itertools.chain([audio_packet], audio_packets) if audio_packet is not None else ():
            output.mux(packet)


def _add_video_stream(output: Any, codec: str, source: VideoReader, size: Size) -> Any:
    stream = output.add_stream(codec, source.frame_rate, _ENCODER_OPTIONS[codec])
    encoder = stream.codec_context
    encoder.width, encoder.height = size
    if source.is_transparent:
        encoder.pix_fmt = "yuva444p10le" if codec == "prores_ks" else "yuva420p"
    else:  # H.264 subsamples chroma only at even sizes
        encoder.pix_fmt = "yuv444p" if codec == "libx264" and (size[0] % 2 or size[1] % 2) else "yuv420p"
    stream.time_base = encoder.time_base = source.stream.time_base
    encoder.colorspace = encoder.color_primaries = encoder.color_trc = BT709
    encoder.color_range = LIMITED_RANGE
    encoder.thread_type = "AUTO"  # frame threads encode while the next frame is painted
    if aspect_ratio := source.stream.sample_aspect_ratio:
        encoder.sample_aspect_ratio = 1 / aspect_ratio if source.is_transposed else aspect_ratio
    return stream
