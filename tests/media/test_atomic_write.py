import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import av
import numpy as np
import pytest
from PIL import Image

from sfumato import SfumatoError, write_image
from sfumato.media.atomic_write import atomic_write, write_bytes
from sfumato.media.video import open_video
from sfumato.media.video_writing import write_video

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))


@contextmanager
def limit_file_size(byte_count):
    """Makes writes short, as a full disk does."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def write_array(path):
    with atomic_write(path) as file:
        np.save(file, np.asarray(NOISE))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic", "gif", "npy", "mp4", "mkv"])
@pytest.mark.parametrize("missing_byte_count", [1, 1000])
def test_a_short_write_is_an_error_and_keeps_the_old_file(tmp_path, suffix, missing_byte_count):
    with av.open(str(source := tmp_path / "source.mkv"), "w") as output:
        stream = output.add_stream("ffv1", 10, width=64, height=64)
        output.mux([*stream.encode(av.VideoFrame.from_image(NOISE)), *stream.encode()])

    def write_output():
        if suffix in ("mp4", "mkv"):
            with open_video(source) as video:
                write_video(video, video.read_frames(), path, "", True)
        elif suffix == "npy":
            write_array(path)
        else:
            write_image(NOISE, path, overwrite=True)

    path = tmp_path / "output" / f"a.{suffix}"
    write_output()
    size = path.stat().st_size
    path.write_bytes(b"old")
    with pytest.raises(SfumatoError, match="cannot write"), limit_file_size(size - missing_byte_count):
        write_output()
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_an_interrupt_during_the_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_overwriting_follows_a_symlink_and_keeps_the_mode(tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to("target")
    write_bytes(link, b"new")
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (True, b"new", 0o640)


def test_a_named_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(SfumatoError, match="not a regular file"):
        write_bytes(path, b"new")
    assert path.is_fifo()


def test_partial_files_are_deleted_only_after_their_writer_dies(tmp_path):
    program = (
        "import pathlib, sys; from sfumato.media.atomic_write import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with atomic_write(tmp_path / "outer"):
            write_bytes(tmp_path / "inner", b"")
        assert len(list(tmp_path.glob(".*.part"))) == 1
        writer.kill()
    write_bytes(tmp_path / "inner", b"")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inner", "outer"]
