import argparse
import collections
from pathlib import Path

import numpy as np
import pytest
import torch

from sfumato import SfumatoError
from sfumato.encoders.checkpoints import read_checkpoint


class WritesMarker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return write_marker, (str(self.path),)


def write_marker(path):
    Path(path).write_text("ran")


class AttributeDict(dict):
    pass


def test_tensors_are_read_past_pickled_objects_and_no_code_runs(tmp_path):
    tensors = {"w": torch.arange(6.0).view(2, 3)}
    extras = {
        "callbacks": {WritesMarker: {"best_score": np.float64(1), "directory": tmp_path}},
        "hyper_parameters": AttributeDict(arguments=argparse.Namespace(lr=1), mean=np.ones(3)),
        "counts": collections.defaultdict(list, a=[1]),
        "hook": WritesMarker(tmp_path / "marker"),
    }
    torch.save({"state_dict": tensors, **extras}, tmp_path / "model.ckpt")
    torch.testing.assert_close(read_checkpoint(tmp_path / "model.ckpt"), tensors)
    assert not (tmp_path / "marker").exists()


def test_a_truncated_checkpoint_is_refused(tmp_path):
    torch.save({"w": torch.ones(999)}, path := tmp_path / "model.ckpt")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(SfumatoError, match="damaged"):
        read_checkpoint(path)
