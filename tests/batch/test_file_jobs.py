import shutil
from pathlib import Path

import pytest

from sfumato import Layer, SfumatoError
from sfumato.batch.file_jobs import plan_file_jobs


@pytest.fixture
def photos(make_image_directory):
    return make_image_directory("in", 2)


@pytest.fixture
def run_files(stylizer, photos, tmp_path):
    """Returns {output name: (input name, status)}. With zero steps, no denoiser runs."""

    def run(style="monet", contents=photos, out=tmp_path / "out", **options):
        outcomes = stylizer.files(contents, style, out, steps=0, **options)
        return {target.name: (source.name, status) for source, target, status, _ in outcomes}

    return run


@pytest.mark.parametrize("change", ["photo", "setting", "mask", "painting", "weight"])
def test_changed_input_is_neither_kept_nor_replaced(run_files, photos, tmp_path, make_image, change):
    def get_status(changed):
        make_image(20 + (changed == "mask")).save(tmp_path / "mask.png")
        make_image(30 + (changed == "painting")).save(tmp_path / "mine.png")
        make_image(changed == "photo").save(photos / "in0.png")
        layers = [Layer(tmp_path / "mine.png", 1 + (changed == "weight"), tmp_path / "mask.png"), "monet"]
        return run_files(layers, photos / "in0.png", seed=int(changed == "setting"))[target.name][1]

    target = tmp_path / "out" / "in0-painted-mine+monet.png"
    assert [get_status(None), get_status(None)] == ["painted", "kept"]
    before = target.read_bytes()
    assert get_status(change) == "failed"
    assert target.read_bytes() == before


def test_adding_or_removing_a_colliding_input_renames_no_output(run_files, photos, make_image):
    first, second = "in0-painted-monet.png", "in0-painted-2-monet.png"
    assert run_files()[first] == ("in0.png", "painted")
    make_image(7).save(photos / "in0.jpg")  # sorts before in0.png
    outputs = run_files()
    assert (outputs[first], outputs[second]) == (("in0.png", "kept"), ("in0.jpg", "painted"))
    (photos / "in0.png").unlink()
    assert run_files(overwrite=True).keys() == {second, "in1-painted-monet.png"}


def test_inputs_with_one_name_keep_their_outputs_in_any_order(run_files, photos, tmp_path, make_image):
    make_image(7).save(tmp_path / "in0.png")
    contents = [photos / "in0.png", tmp_path / "in0.png"]
    names = list(run_files(contents=contents))
    assert list(run_files(contents=contents[::-1]).items()) == [(name, ("in0.png", "kept")) for name in names[::-1]]


def test_outputs_are_not_taken_as_inputs(run_files, photos, tmp_path):
    run_files(out=photos / "first")
    run_files("klee", photos / "in0.png", photos / "renamed.jpg")
    assert len(run_files("klee", out=photos)) == 2
    assert len(plan_file_jobs(sorted(photos.glob("*.*")), None, ["x"])) == 2
    assert len(plan_file_jobs([photos / "first"], str(tmp_path / "again"), ["x"])) == 2
    with pytest.raises(SfumatoError, match="nothing but earlier outputs"):
        plan_file_jobs([photos / "first"], str(photos / "first"), ["x"])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_output_that_is_its_own_input_is_refused(stylizer, photos, link, overwrite):
    source = photos / "in0.png"
    before, target = source.read_bytes(), photos / "link.png" if link else source
    if link:
        link(target, source)
    (outcome,) = stylizer.files(source, "monet", target, overwrite, steps=0)
    assert "is its own input" in outcome.problem
    assert source.read_bytes() == before


def test_long_and_similar_names_stay_distinct(photos):
    for name in ("é" * 120 + "a.png", "é" * 120 + "b.png", "IN0.jpg"):
        shutil.copy(photos / "in0.png", photos / name)
    names = [job.target.name for job in plan_file_jobs([photos], None, ["葛" * 80])]
    assert len({name.casefold() for name in names}) == 5
    assert max(len(name.encode()) for name in names) <= 255


def test_skipped_files_are_counted(photos, caplog):
    for name in ("a.txt", "b.pdf", ".hidden"):
        (photos / name).write_text("text")
    assert len(plan_file_jobs([photos], None, ["x"])) == 2
    assert caplog.messages == [f"Skipped files that are not images (2), such as {photos / 'a.txt'}"]
