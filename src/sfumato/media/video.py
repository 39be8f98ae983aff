"""Reads a video as a stream of upright, progressive sRGB frames with their timestamps."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from sfumato.errors import SfumatoError
from sfumato.media.color import HLG, PQ, WIDE_GAMUTS, build_hdr_lookup_table, compute_srgb_matrix
from sfumato.media.reading import has_transparency

MAX_FRAME_PIXELS = 8192 * 4320
DEMUXERS = "mov,matroska,avi,mpeg,mpegts,asf,ogg"  # no playlists, which would open other files or hosts
UNSPECIFIED = 2  # a CICP code point
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders ignore WebM's alpha


class TimedFrame(NamedTuple):
    image: Image.Image
    timestamp: int  # in the stream's time base, from the start of the file
    duration: int


class VideoReader:
    """The first video stream of a file. `open_video` yields one."""

    def __init__(self, path: Path, container: Any) -> None:
        self.path, self.container = path, container
        streams = [each for each in container.streams.video if not each.disposition & each.disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            raise SfumatoError(f"{path} holds no video that can be decoded")
        self.stream, self.decoder = streams[0], streams[0].codec_context
        if self.decoder.width * self.decoder.height > MAX_FRAME_PIXELS:
            raise SfumatoError(f"{path} has frames larger than the limit of 8192 x 4320")
        self.frame_rate: Fraction = self.stream.guessed_rate or Fraction(25)
        seconds = (self.stream.duration or 0) * self.stream.time_base or (container.duration or 0) / av.time_base
        self.estimated_frame_count: int = round(seconds * (self.stream.average_rate or self.frame_rate))
        starts = [
            x.start_time * x.time_base for x in (self.stream, *container.streams.audio) if x.start_time is not None
        ]
        self.start_seconds: Fraction = min(starts, default=Fraction(0))
        self.is_transposed = False  # whether the stored frames are on their side; known after the first frame
        self.has_alpha = bool(self.decoder.format) and any(each.is_alpha for each in self.decoder.format.components)
        if _get_tag(self.stream, "alpha_mode") == "1" and self.decoder.name in _ALPHA_DECODERS:
            self.decoder, self.has_alpha = av.CodecContext.create(_ALPHA_DECODERS[self.decoder.name], "r"), True

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Whether any pixel of any frame is not opaque. For a stream with alpha, this decodes the file again."""
        if not self.has_alpha:
            return False
        with open_video(self.path) as video:
            return any(has_transparency(frame.image) for frame in video.read_frames())

    def read_frames(self) -> Iterator[TimedFrame]:
        """Yield RGB frames, or RGBA if the stream has alpha, at the size and orientation of the first one."""
        pending: deque[Any] = deque()
        first, graph, graph_key, is_interlaced = None, None, None, False
        for frame in self._decode_frames():
            first, is_interlaced = first or frame, is_interlaced or frame.interlaced_frame
            pending.append((frame.pts, frame.duration, build_hdr_lookup_table(frame.color_primaries, frame.color_trc)))
            if (key := (frame.width, frame.height, frame.format.name, is_interlaced)) != graph_key:
                yield from _filter_frame(graph, None, pending) if graph else ()
                graph, graph_key = self._build_graph(frame, first, is_interlaced), key
            yield from _filter_frame(graph, frame, pending)
        if graph is None:
            raise SfumatoError(f"{self.path} has no frames")
        yield from _filter_frame(graph, None, pending)

    def _decode_frames(self) -> Iterator[Any]:
        """Yield the decoded frames, each with a duration and a strictly increasing timestamp."""
        time_base = self.stream.time_base
        period, offset = max(1, round(1 / (self.frame_rate * time_base))), round(self.start_seconds / time_base)
        frame, timestamp = None, -period
        for packet in self.container.demux(self.stream):
            if packet.is_corrupt:
                raise SfumatoError(f"{self.path} is damaged or truncated")
            if packet.size or packet.pts is None:
                decoded = [(each, each.pts) for each in self.decoder.decode(packet)]
            else:  # an empty packet repeats the previous frame
                decoded = [(frame, packet.pts)] if frame else []
            for frame, pts in decoded:
                is_valid = pts is not None and pts - offset > max(timestamp, -1)
                timestamp = pts - offset if is_valid else timestamp + period
                frame.pts, frame.duration = timestamp, frame.duration or period
                yield frame

    def _build_graph(self, frame: Any, first: Any, is_interlaced: bool) -> Any:
        """Return a filter graph that converts frames like `frame` to sRGB at the size and orientation of `first`."""
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist() if matrix else (1, 0, 0, 0, 1)
        self.is_transposed = abs(b) > abs(a)
        x_scale, y_scale = (c, b) if self.is_transposed else (a, d)
        scale = f"{first.width}:{first.height}:flags=bicubic+full_chroma_int+accurate_rnd"
        if frame.colorspace == UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
            scale += ":in_color_matrix=bt709"  # as players assume for HD
        filters = [("bwdif", "mode=send_frame:deint=interlaced")] * is_interlaced + [("scale", scale)]
        if frame.color_primaries in WIDE_GAMUTS and frame.color_trc not in (PQ, HLG):
            filters += _build_gamut_filters(frame.color_primaries)
        filters += [("format", "rgba" if self.has_alpha else "rgb24")]
        filters += [("transpose", "cclock_flip")] * self.is_transposed
        filters += [("hflip", "")] * (x_scale < 0) + [("vflip", "")] * (y_scale < 0) + [("buffersink", "")]
        graph = av.filter.Graph()
        source = graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=self.stream.time_base
        )
        graph.link_nodes(source, *(graph.add(name, arguments or None) for name, arguments in filters)).configure()
        return graph


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    """Yield a reader for `path`. An FFmpeg error in the block becomes a `SfumatoError` that names the file."""
    try:
        with av.open(f"file:{path.absolute()}", container_options={"format_whitelist": DEMUXERS}) as container:
            yield VideoReader(path, container)
    except av.FFmpegError as error:
        raise SfumatoError(f"{path} cannot be read or rewritten as a video: {error.strerror}") from error


def read_comment(path: Path) -> str:
    with open_video(path) as video:
        return _get_tag(video.container, "comment")


def _get_tag(owner: Any, name: str) -> str:
    return str({key.lower(): value for key, value in owner.metadata.items()}.get(name, ""))


def _build_gamut_filters(primaries: int) -> list[tuple[str, str]]:
    """Return filters that convert to sRGB's primaries in linear light (BT.1886). swscale shifts saturated colours."""
    matrix = compute_srgb_matrix(WIDE_GAMUTS[primaries])
    mixer = ":".join(f"{'rgb'[row]}{'rgb'[column]}={value:.6f}" for (row, column), value in np.ndenumerate(matrix))
    decode, encode = (":".join(f"{channel}=gammaval({gamma})" for channel in "rgb") for gamma in (2.4, 1 / 2.4))
    return [("format", "gbrap16le"), ("lutrgb", decode), ("colorchannelmixer", mixer), ("lutrgb", encode)]


def _filter_frame(graph: Any, frame: Any, pending: deque[Any]) -> Iterator[TimedFrame]:
    """Push `frame`, or None to flush, and yield the frames that are ready. Deinterlacing delays them by one."""
    graph.vpush(frame)
    with contextlib.suppress(av.BlockingIOError, av.EOFError):
        while True:
            image = Image.fromarray(graph.vpull().to_ndarray())
            timestamp, duration, hdr_table = pending.popleft()
            yield TimedFrame(image.filter(hdr_table) if hdr_table else image, timestamp, duration)
