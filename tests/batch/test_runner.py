"""The runner, with jobs that need no model."""

import os
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from sfumato.batch import runner
from sfumato.batch.runner import run_jobs


class PromptJob(NamedTuple):
    source: str
    target: Path


def load_color(job):
    return lambda metadata, progress: Image.new("RGB", (8, 8), job.source)


@pytest.fixture
def jobs(tmp_path):
    return [PromptJob(color, tmp_path / f"{color}.png") for color in ("red", "green", "blue")]


def get_statuses(jobs, load_job=load_color, fingerprint="settings", **options):
    return [outcome.status for outcome in run_jobs(jobs, lambda job: fingerprint, load_job, **options)]


def test_second_run_loads_only_the_missing_outputs(jobs):
    assert get_statuses(jobs) == ["painted"] * 3
    jobs[1].target.unlink()
    loaded = []
    assert get_statuses(jobs, lambda job: loaded.append(job) or load_color(job)) == ["kept", "painted", "kept"]
    assert loaded == [jobs[1]]
    assert get_statuses(jobs, overwrite=True) == ["painted"] * 3


def test_output_of_other_settings_or_source_is_not_replaced(jobs):
    get_statuses(jobs[:2])
    jobs[2].target.write_text("not an output")
    before = [job.target.read_bytes() for job in jobs]
    assert get_statuses(jobs, fingerprint="other settings") == ["failed"] * 3
    assert get_statuses([jobs[0]._replace(source="black")]) == ["failed"]
    assert [job.target.read_bytes() for job in jobs] == before


@pytest.mark.parametrize("stage", ["load", "render", "write"])
@pytest.mark.parametrize("error", [ZeroDivisionError("bad EXIF"), MemoryError(), PermissionError(13, "denied")])
def test_any_exception_fails_only_its_job(jobs, monkeypatch, stage, error):
    def fail_at(current_stage, name):
        if current_stage == stage and name == "green":
            raise error

    def load_job(job):
        fail_at("load", job.source)
        return lambda *arguments: fail_at("render", job.source) or load_color(job)(*arguments)

    write_image = runner.write_image
    monkeypatch.setattr(runner, "write_image", lambda *args: fail_at("write", args[1].stem) or write_image(*args))
    outcomes = list(run_jobs(jobs, lambda job: "", load_job))
    assert [outcome.status for outcome in outcomes] == ["painted", "failed", "painted"]
    assert outcomes[1].problem.startswith("green: ")
    assert [job.target.exists() for job in jobs] == [True, False, True]


def test_exception_from_the_progress_callback_cancels_the_batch(jobs):
    with pytest.raises(ZeroDivisionError):
        get_statuses(jobs, lambda job: lambda metadata, progress: progress(0), progress=lambda fraction: 1 / fraction)


def test_reading_and_writing_overlap_rendering(jobs, monkeypatch):
    events = {name: threading.Event() for name in ("load blue", "write red")}
    write_image = runner.write_image
    monkeypatch.setattr(runner, "write_image", lambda *args: events["write red"].set() or write_image(*args))

    def load_job(job):
        def render(*arguments):
            assert job.source != "green" or all(event.wait(timeout=20) for event in events.values())
            return load_color(job)(*arguments)

        if job.source == "blue":
            events["load blue"].set()
        return render

    assert get_statuses(jobs, load_job) == ["painted"] * 3


def test_ctrl_c_leaves_only_whole_files(jobs, tmp_path, monkeypatch):
    """The interrupt arrives inside the second write, when half of its bytes have reached the disk."""
    jobs[1].target.write_text("previous file")
    descriptors = []

    def interrupt_second_write(descriptor):
        descriptors.append(descriptor)
        if len(descriptors) == 2:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt_second_write)
    with pytest.raises(KeyboardInterrupt):
        get_statuses(jobs, overwrite=True)
    assert set(tmp_path.iterdir()) == {jobs[0].target, jobs[1].target}
    assert Image.open(jobs[0].target).getpixel((7, 7)) == (255, 0, 0)
    assert jobs[1].target.read_text() == "previous file"
