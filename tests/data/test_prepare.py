import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from sfumato import SfumatoError
from sfumato.data.cache import Column
from sfumato.data.crops import CropConfig
from sfumato.data.prepare import DatasetSpec, prepare_datasets

CROPS = CropConfig(32, (48, 64))
DESCRIPTORS = Path("/proc/self/fd")


@pytest.fixture
def preparer(make_image_directory, tmp_path, monkeypatch):
    """Prepares twelve images with a column of mean colours, and counts the crops that it computes."""
    monkeypatch.setattr("sfumato.data.cache.MEAN_SHARD_IMAGE_COUNT", 3)

    class Preparer:
        directory, cache, computed_count, interrupt_after = make_image_directory("art", 12), tmp_path / "cache", 0, 99

        def compute_means(self, pixels):
            if self.computed_count >= self.interrupt_after:
                raise KeyboardInterrupt
            self.computed_count += len(pixels)
            return pixels.float().mean((1, 2))

        def __call__(self, data=None, crops=CROPS, encoder="one", cached=True, **options):
            self.computed_count = 0
            specs = {"paintings": DatasetSpec(crops, [Column("mean", encoder, self.compute_means)])}
            directories = {"paintings": data or self.directory}
            return prepare_datasets(specs, directories, self.cache if cached else None, **options)["paintings"]

    return Preparer()


def read_rows(dataset, epoch_count=1):
    return [tuple(row) for row in dataset.read_samples(range(epoch_count * dataset.row_count))["mean"].tolist()]


def test_an_epoch_has_every_row_once_and_a_second_run_computes_nothing(preparer):
    rows = read_rows(preparer())
    assert len(set(rows)) == preparer.computed_count == 12
    assert read_rows(preparer()) == rows
    assert preparer.computed_count == 0


@pytest.mark.skipif(not DESCRIPTORS.is_dir(), reason="needs /proc")
def test_an_open_dataset_neither_holds_nor_reopens_files(preparer):
    expected, descriptor_count = read_rows(preparer()), len(list(DESCRIPTORS.iterdir()))
    dataset = preparer()
    assert len(list(DESCRIPTORS.iterdir())) <= descriptor_count
    shutil.rmtree(preparer.cache)
    assert read_rows(dataset) == expected


def test_without_a_cache_each_sample_is_a_new_repeatable_crop(preparer):
    rows = read_rows(preparer(cached=False), 2)
    assert len(set(rows)) == 24
    assert read_rows(preparer(cached=False), 2) == rows


def test_an_interrupted_preparation_resumes(preparer):
    preparer.interrupt_after = 4
    with pytest.raises(KeyboardInterrupt):
        preparer()
    finished_count, preparer.interrupt_after = preparer.computed_count, 99
    with pytest.raises(SfumatoError, match="unfinished"):
        preparer(preparer.cache)
    assert preparer().row_count == 12
    assert preparer.computed_count == 12 - finished_count


def test_changed_and_removed_images_are_detected_when_the_cache_is_given(preparer, make_image):
    before = set(read_rows(preparer()))
    make_image(99).save(preparer.directory / "art0.png")
    (preparer.directory / "art1.png").unlink()
    after = set(read_rows(preparer(preparer.cache)))
    assert (len(before - after), len(after - before)) == (2, 1)


@pytest.mark.parametrize("change", [{"encoder": "two"}, {"crops": CropConfig(32, (32, 32))}])
def test_other_settings_are_recomputed_or_refused(preparer, change):
    preparer()
    shutil.copytree(preparer.cache, old := preparer.cache.with_name("old"))
    preparer(**change)
    assert preparer.computed_count == 12
    shutil.rmtree(preparer.directory)
    assert preparer(old).row_count == 12
    with pytest.raises(SfumatoError, match="other settings"):
        preparer(old, **change)
    with pytest.raises(SfumatoError, match=r"train\.cache=true"):
        preparer(old, cached=False)


def test_a_damaged_or_newer_cache_is_explained(preparer):
    preparer()
    path = next(preparer.cache.rglob("*.npy"))
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(SfumatoError, match="damaged: delete it"):
        preparer()
    path.unlink()
    assert preparer().row_count == 12
    (preparer.cache / "index.json").write_text('{"format": 3}')
    with pytest.raises(SfumatoError, match="format 3, newer than 2"):
        preparer(preparer.cache)


@pytest.mark.parametrize("cached", [True, False])
def test_unusable_images_are_logged_and_skipped(preparer, make_image, caplog, cached):
    (preparer.directory / "broken.jpg").write_bytes(b"not an image")
    make_image(size=(8, 8)).save(preparer.directory / "tiny.png")
    assert preparer(cached=cached).image_count == 12
    assert "broken.jpg" in caplog.text
    assert "tiny.png" in caplog.text


def test_a_rare_group_is_sampled_more_often(preparer, caplog):
    labels = [{"file_name": f"art{index}.png", "movement": "rare" if index == 0 else "usual"} for index in range(12)]
    (preparer.directory / "art0.png").rename(preparer.directory / "\u00e9.png")
    labels[0]["file_name"] = "e\u0301.png "
    labels[1]["movement"] = " usual"
    (preparer.directory / "metadata.jsonl").write_text("\r\n".join(map(json.dumps, labels)), encoding="utf-8-sig")
    counts = sorted(Counter(read_rows(preparer(balance_column="movement"), 100)).values())
    assert not caplog.text
    assert counts[-2] / counts[0] < 1.5
    assert counts[-1] / counts[5] == pytest.approx(11**0.5, rel=0.1)


def test_an_image_that_has_become_readable_is_added_to_the_cache(preparer, monkeypatch, make_image):
    make_image(size=(20, 20)).save(preparer.directory / "small.png")
    assert preparer().row_count == 12
    monkeypatch.setattr("sfumato.data.crops.MIN_SIDE", 16)
    assert len(set(read_rows(preparer()))) == 13


def test_the_contact_sheets_of_a_run_are_not_training_data(preparer, make_image):
    (preparer.directory / "run" / "samples").mkdir(parents=True)
    (preparer.directory / "run" / "checkpoint.pt").touch()
    make_image(99).save(preparer.directory / "run" / "samples" / "1.jpg")
    assert preparer().row_count == 12


def test_wikiart_and_coco_layouts_load_despite_other_files(preparer, make_image, caplog):
    for seed, name in enumerate(["Baroque/a.jpg", "Ukiyo_e/deep/a.JPG", "train2017/000000000009.jpg"], 50):
        (preparer.directory / name).parent.mkdir(parents=True)
        make_image(seed).save(preparer.directory / name)
    for name in ("classes.csv", "Baroque/Thumbs.db", "Baroque/._a.jpg", "Baroque/empty.jpg", "train2017/cut.jpg"):
        (preparer.directory / name).touch()
    (preparer.directory / "page.jpg").write_text("<html>")
    assert preparer().image_count == 15
    expected = "not images (2)", "classes.csv", "Thumbs.db", "empty.jpg", "cut.jpg", "2 images were skipped"
    assert all(text in caplog.text for text in expected)
