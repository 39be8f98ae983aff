import numpy as np
import pytest

from sfumato import SfumatoError
from sfumato.config import Config, check_format_version, parse_config, validate_options
from sfumato.diffusion.processes import Ddpm, Flow


class ExampleConfig(Config, frozen=True):
    strength: float = 1.0
    process: Ddpm | Flow | None = None


def get_error(function, *arguments):
    with pytest.raises(SfumatoError) as raised:
        function(*arguments)
    return str(raised.value)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"length": 1}, "strength"),
        ({"schedul": 1}, None),
        ({"process": {"kind": "ddpm", "strength": 1}}, "length"),
        ({"process": {"kind": "flow", "strength": 1}}, None),
    ],
)
def test_suggestion_is_valid_in_the_same_table(values, expected):
    suggestion = get_error(parse_config, values, ExampleConfig, "recipe").partition("did you mean ")[2]
    assert suggestion == (f"`{expected}`?" if expected else "")


def test_options_are_validated_by_name():
    assert validate_options({"strength": np.float32(0.5), "process": None}, ExampleConfig) == {"strength": 0.5}
    assert get_error(validate_options, {"schedule": None}, ExampleConfig) == "unknown option `schedule`"
    assert get_error(validate_options, {"strenght": 1}, ExampleConfig).endswith("did you mean `strength`?")
    assert "strength cannot be" in get_error(validate_options, {"strength": np.ones(2)}, ExampleConfig)


@pytest.mark.parametrize("version", [0, "0", -1, 1.5, "x", None, [], 3, "10"])
def test_only_a_newer_format_is_told_to_upgrade(version):
    check_format_version("1", 2, "file", "model")
    assert ("upgrade" in get_error(check_format_version, version, 2, "file", "model")) == (version in (3, "10"))
