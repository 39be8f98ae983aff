"""The import graph, and the contents of the wheel."""

import ast
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

import sfumato
from sfumato.extras import EXTRA_MODULES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "sfumato"
# Every package and root module. Each imports only from itself and from those after it.
LAYERS = [
    *("__main__", "app", "__init__", "experiments", "evaluation", "training", "data", "pipelines", "batch", "storage"),
    *("encoders", "device", "models", "diffusion", "ops", "media", "hub", "extras", "config", "rng", "progress"),
    "errors",
]


def list_imports(nodes, package):
    """Yield the absolute names that `nodes` import. A public name of `sfumato` stands for its module."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for name in (alias.name for alias in node.names if alias.name != "__version__"):
                is_public = module == "sfumato" and name in sfumato.__all__
                yield getattr(sfumato, name).__module__ if is_public else f"{module}.{name}"


def find_upward_imports(source, layer, package="sfumato"):
    names = [name for name in list_imports(ast.walk(ast.parse(source)), package) if name.split(".")[0] == "sfumato"]
    return [name for name in names if f"{name}.__init__".split(".")[1] not in LAYERS[LAYERS.index(layer) :]]


def iterate_modules():
    """Yield the path, the source and the enclosing package of each module."""
    for path in PACKAGE.rglob("*.py"):
        package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
        yield path.relative_to(PACKAGE), path.read_text(encoding="utf-8"), package


def test_each_layer_imports_only_from_those_below_it():
    for path, source, package in iterate_modules():
        assert find_upward_imports(source, Path(path.parts[0]).stem, package) == [], path


@pytest.mark.parametrize(
    "source",
    [
        "import sfumato",
        "import sfumato.app.cli",
        "from sfumato import Stylizer",
        "from sfumato import device",
        "from .. import pipelines",
        "def load():\n    from sfumato.device import Runtime",
    ],
)
def test_layer_check_sees_every_form_of_import(source):
    assert len(find_upward_imports(source, "media", "sfumato.media")) == 1


def test_format1_code_is_imported_only_on_demand():
    for path, source, package in iterate_modules():
        eager_imports = list_imports(ast.parse(source).body, package)
        assert "format1" in path.parts or not any(".storage.format1" in name for name in eager_imports), path


def test_inference_imports_no_extra_at_module_level():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert EXTRA_MODULES.keys() == project["optional-dependencies"].keys() - {"dev"}
    extras = {module for extra in ("diffusers", "transformers", "train", "evaluate") for module in EXTRA_MODULES[extra]}
    assert not [requirement for requirement in project["dependencies"] if requirement.split(">")[0] in extras]
    for path, source, package in iterate_modules():
        if path.parts[0] not in ("experiments", "evaluation", "training"):
            assert not extras & {name.split(".")[0] for name in list_imports(ast.parse(source).body, package)}, path


def test_bundled_weights_are_within_the_size_limits():
    sizes = [path.stat().st_size for path in PACKAGE.rglob("*.safetensors")]
    assert 1e6 < max(sizes) <= 50e6
    assert sum(sizes) <= 160e6


def test_wheel_holds_every_file_of_the_package(tmp_path):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    files = [path for path in PACKAGE.rglob("*.*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.relative_to(PACKAGE.parent).as_posix() for path in files} <= packed
