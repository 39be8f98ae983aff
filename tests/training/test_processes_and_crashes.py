"""Training in separate processes: killed during a save, and distributed."""

import signal
import subprocess
import sys

import pytest
import torch

from sfumato import SfumatoError

KILL_DURING_THIRD_SAVE = """
results, save = [], torch.save
def save_or_kill(checkpoint, file):
    if len(results) == 2:
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), 9)
    results.append(save(checkpoint, file))
torch.save = save_or_kill
"""
RECORD_BARRIERS_AND_PREPARATION = """
from sfumato.training import runs
barrier, prepare_datasets = torch.distributed.barrier, runs.prepare_datasets
def record(event):
    with open(f"events{os.environ['RANK']}", "a") as file:
        print(event, file=file)
def record_barrier(group=None, **options):
    backend = (group or torch.distributed.group.WORLD)._get_backend(torch.device("cpu"))
    record("long" if backend.options._timeout.days >= 1 else "short")
    return barrier(group, **options)
def record_preparation(*arguments):
    record("cached" if os.path.exists("run/cache/index.json") else "empty")
    return prepare_datasets(*arguments)
torch.distributed.barrier, runs.prepare_datasets = record_barrier, record_preparation
"""


@pytest.fixture
def run_subprocess(tmp_path, get_tiny_overrides):
    """Runs `sfumato train` into tmp_path / "run", after the Python code `patch`."""

    def run(recipe, patch, *overrides, launcher=()):
        (tmp_path / "patched.py").write_text(f"import os, torch\n{patch}\nfrom sfumato.app.cli import main\nmain()")
        command = [sys.executable, *launcher, "patched.py", "train", recipe, "--data", "art", "-o", "run"]
        command += [word for override in [*get_tiny_overrides(recipe), *overrides] for word in ("--set", override)]
        return subprocess.run(
            [*command, "--steps", "4", "--device", "cpu"], cwd=tmp_path, capture_output=True, text=True
        )

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and resource limits")
def test_a_kill_during_a_save_and_a_full_disk_lose_nothing(run_subprocess, run_training, read_state, tmp_path):
    import resource

    assert run_subprocess("style", KILL_DURING_THIRD_SAVE, "train.save_minutes=0").returncode == -signal.SIGKILL
    checkpoint, limits = (tmp_path / "run" / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert list(tmp_path.glob("run/.*.part"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint) // 2, limits[1]))
    try:
        with pytest.raises(SfumatoError, match="disk"):
            run_training("run", steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "run" / "checkpoint.pt").read_bytes() == checkpoint
    actual, expected = (read_state(run_training(name, steps=4)) for name in ("run", "uninterrupted"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert not list(tmp_path.glob("run/.*.part"))


def test_two_processes_wait_for_the_cache_and_agree_with_one(run_subprocess, run_training, read_state, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = run_subprocess("super-resolution", RECORD_BARRIERS_AND_PREPARATION, launcher=launcher)
    assert result.returncode == 0, result.stderr
    events = [(tmp_path / f"events{rank}").read_text().split()[:3] for rank in (0, 1)]
    assert events == [["empty", "long", "long"], ["long", "cached", "long"]]
    expected = read_state(run_training("single", "train.micro_batch_size=2", recipe="super-resolution", steps=4))
    assert expected[0]["model.conv_out.weight"].abs().mean() > 1e-3
    torch.testing.assert_close(read_state(tmp_path / "run" / "model"), expected, atol=2e-4, rtol=0)
