"""Carries a video's audio tracks to another container: copied where that is exact, and otherwise re-encoded."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

from sfumato.media.formats import VideoFormat
from sfumato.media.video import VideoReader, open_video

SAMPLE_RATE = 48000
MIN_COPIED_SAMPLE_RATE = 16000  # MP4 has no MP3 below this
TOLERANCE_SECONDS = Fraction(1, 10)  # above an encoder's priming and the jitter of timestamps
_LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}  # by channel count: those that both AAC and Opus take
_COMMON_CODECS = {"aac", "ac3", "alac", "eac3", "mp3"}
_PCM_CODECS = {"pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_f32le"}
_COPYABLE_CODECS = {  # by container: what its muxer takes and players read
    "mp4": _COMMON_CODECS | {"flac", "opus"},
    "mov": _COMMON_CODECS | _PCM_CODECS,
    "matroska": _COMMON_CODECS | _PCM_CODECS | {"dts", "flac", "mp2", "opus", "truehd", "vorbis"},
    "webm": {"opus", "vorbis"},
}


class _TrackCopier:
    def __init__(self, track: Any, output: Any, start_seconds: Fraction) -> None:
        self.stream, self.offset = output.add_stream_from_template(track), round(start_seconds / track.time_base)

    def convert_packet(self, packet: Any) -> Iterator[Any]:
        if packet.size:
            packet.stream = self.stream
            packet.pts = packet.dts = packet.pts - self.offset
            yield packet


class _TrackEncoder:
    def __init__(self, track: Any, output: Any, start_seconds: Fraction, codec: str) -> None:
        self.layout = _LAYOUTS.get(track.codec_context.channels, "stereo")
        self.stream = output.add_stream(codec, SAMPLE_RATE, layout=self.layout)
        self.start_seconds, self.sample_index = start_seconds, 0
        self.resampler: Any = None
        self.input_key: tuple[str, str, int] | None = None

    def convert_packet(self, packet: Any) -> Iterator[Any]:
        """The decoder drops the samples that an edit list cuts. Timestamps count samples, except across a gap."""
        if not packet.size and packet.pts is not None:
            return
        for frame in packet.decode():
            if frame.pts is not None:
                stated_index = round((frame.pts * frame.time_base - self.start_seconds) * SAMPLE_RATE)
                if stated_index - self.sample_index > TOLERANCE_SECONDS * SAMPLE_RATE * bool(self.resampler):
                    self.sample_index = stated_index
            if (key := (frame.format.name, frame.layout.name, frame.sample_rate)) != self.input_key:
                self.resampler, self.input_key = av.AudioResampler("fltp", self.layout, SAMPLE_RATE), key
            frame.pts = None
            yield from self._encode_frame(frame)
        if not packet.size:  # the end of the track
            yield from self._encode_frame(None) if self.resampler else ()
            yield from self.stream.encode(None)

    def _encode_frame(self, frame: Any) -> Iterator[Any]:
        for resampled in filter(None, self.resampler.resample(frame)):
            resampled.pts, resampled.time_base = self.sample_index, Fraction(1, SAMPLE_RATE)
            self.sample_index += resampled.samples
            yield from self.stream.encode(resampled)


def add_audio_streams(source: VideoReader, output: Any, video_format: VideoFormat) -> Iterator[Any]:
    """Add a stream to `output` for each decodable track of `source`, and return an iterator over their packets."""
    tracks = [
        track for track in source.container.streams.audio if track.codec_context and track.codec_context.sample_rate
    ]
    converters: dict[int, _TrackCopier | _TrackEncoder] = {}
    for track in tracks:
        is_supported = track.codec_context.codec.canonical_name in _COPYABLE_CODECS[video_format.container]
        is_supported &= track.codec_context.sample_rate >= MIN_COPIED_SAMPLE_RATE
        if is_supported and _has_regular_timestamps(source, track.index):
            converters[track.index] = _TrackCopier(track, output, source.start_seconds)
        else:
            converters[track.index] = _TrackEncoder(track, output, source.start_seconds, video_format.audio_codec)
    packets = source.container.demux(*tracks) if tracks else ()
    return (result for packet in packets for result in converters[packet.stream.index].convert_packet(packet))


def _has_regular_timestamps(source: VideoReader, track_index: int) -> bool:
    """Return whether every packet has an increasing timestamp, and an edit list cuts no more than the priming."""
    previous_pts, cut_seconds = None, Fraction(0)
    with open_video(source.path) as video:
        for packet in video.container.demux(video.container.streams[track_index]):
            if not packet.size:
                continue
            if packet.pts is None or (previous_pts is not None and packet.pts <= previous_pts):
                return False
            if packet.is_discard or packet.pts * packet.time_base < source.start_seconds:
                cut_seconds += (packet.duration or 0) * packet.time_base
            previous_pts = packet.pts
    return cut_seconds <= TOLERANCE_SECONDS
