import pytest

from sfumato import SfumatoError
from sfumato.training.recipes import BUNDLED, load_recipe


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("*.toml")))
def test_every_bundled_recipe_loads(name):
    assert load_recipe(name, ["train.seed=5"]).train.seed == 5


def test_any_value_can_be_overridden():
    recipe = load_recipe("style", ["train.batch_size=7", "model.denoiser.widths=[8, 64, 16]", "autoencoder=my runs/1"])
    assert (recipe.train.batch_size, recipe.model.denoiser.widths, recipe.autoencoder) == (7, (8, 64, 16), "my runs/1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.bacth_size=7", "did you mean 'train.batch_size'"),
        ("train.batch_size=0", "train.batch_size"),
        ("train.batch_size", "KEY=VALUE"),
        ("train.batch_size=many", "not a number"),
        ("paintings.crop_size=40", "multiple of 32"),
        ("paintings.crop_size=64", "must be equal"),
    ],
)
def test_an_invalid_override_is_explained(override, message):
    with pytest.raises(SfumatoError, match=message):
        load_recipe("style", [override])


def test_a_misspelt_key_in_a_file_is_explained(tmp_path):
    (tmp_path / "mine.toml").write_text((BUNDLED / "style.toml").read_text().replace("warmup_steps", "warmup_step"))
    with pytest.raises(SfumatoError, match="did you mean `warmup_steps`"):
        load_recipe(str(tmp_path / "mine.toml"))


def test_a_file_with_a_byte_order_mark_and_crlf_loads(tmp_path):
    (tmp_path / "mine.toml").write_text((BUNDLED / "style.toml").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(str(tmp_path / "mine.toml")) == load_recipe("style")
