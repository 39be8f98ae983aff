"""Hub downloads, from a server on loopback that answers as the hub does."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, close_session

from sfumato import Painter, SfumatoError, Stylizer
from sfumato.errors import MissingFileError
from sfumato.hub import download_file
from sfumato.storage.model_directory import BUNDLED

FIRST, SECOND = "1" * 40, "2" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        revision, _, name = self.path.removeprefix("/someone/oils/resolve/").partition("/")
        commit = hub.refs.get(revision, revision)
        status = hub.failures.pop(0) if hub.failures else 200 if name in hub.commits.get(commit, ()) else 404
        self.body = hub.commits[commit][name] if status == 200 else b""
        self.send_response(status)
        if commit in hub.commits:
            self.send_header("X-Repo-Commit", commit)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound" if commit in hub.commits else "RevisionNotFound")
        self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.send_header("Content-Length", len(self.body))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A repository someone/oils with two commits, and an empty cache. Retries do not wait."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.requests, server.failures, server.refs = [], [], {"main": FIRST, "v2": SECOND}
    server.commits = {commit: {"config.json": b"{}", "notes.txt": commit.encode()} for commit in (FIRST, SECOND)}
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    close_session()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    monkeypatch.undo()
    close_session()


@pytest.fixture
def model_hub(hub):
    """Both commits hold the bundled model `style`; the second has another default step count."""
    files = {path.name: path.read_bytes() for path in (BUNDLED / "style").iterdir()}
    config = json.loads(files["config.json"])
    config["model"]["style"]["defaults"]["steps"] = 77
    hub.commits = {FIRST: files, SECOND: files | {"config.json": json.dumps(config).encode()}}
    return hub


@pytest.mark.parametrize("status", [429, 503])
def test_transient_failure_is_retried(hub, status):
    hub.failures += [status] * 2
    assert download_file("someone/oils", "notes.txt").read_text() == FIRST


@pytest.mark.parametrize(("status", "advice"), [(401, "private"), (403, "denied"), (429, "limiting"), (503, "later")])
def test_persistent_failure_names_its_status(hub, status, advice):
    hub.failures += [status] * 20
    with pytest.raises(SfumatoError, match=f"HTTP {status}: .*{advice}") as raised:
        download_file("someone/oils", "notes.txt")
    assert not isinstance(raised.value, MissingFileError)


def test_missing_file_is_requested_once(hub):
    download_file("someone/oils", "config.json")
    for _ in range(2):
        with pytest.raises(MissingFileError):
            download_file("someone/oils", "other.txt")
    assert sum("other.txt" in path for path in hub.requests) == 1


def test_later_file_comes_from_the_commit_of_the_config(hub):
    download_file("someone/oils", "config.json")
    hub.refs["main"] = SECOND
    assert download_file("someone/oils", "notes.txt").read_text() == FIRST
    assert download_file("someone/oils", "notes.txt", revision="main").read_text() == SECOND


@pytest.mark.parametrize("name", ["config.json", "denoiser.safetensors"])
def test_remedy_for_a_damaged_cached_file_works(model_hub, name):
    expected = model_hub.commits[FIRST][name]
    download_file("someone/oils", name).write_bytes(expected[:-9])
    with pytest.raises(SfumatoError, match="damaged: delete ") as raised:
        download_file("someone/oils", name)
    Path(str(raised.value).partition("delete ")[2].removesuffix(" to download it again")).unlink()
    assert download_file("someone/oils", name).read_bytes() == expected


def test_model_loads_from_one_commit_and_then_from_the_cache(model_hub, multi_step_stylizer, make_image, caplog):
    with pytest.raises(SfumatoError, match="not cached"):
        Stylizer.from_pretrained("someone/oils", "cpu", local_files_only=True)
    assert not model_hub.requests
    Stylizer.from_pretrained("someone/oils", "cpu")
    assert {path.split("/")[4] for path in model_hub.requests if path.endswith(".safetensors")} == {FIRST}
    assert "Downloading the model once" in caplog.text
    model_hub.requests.clear()
    options = {"steps": 1, "brush": 8}
    actual = Stylizer.from_pretrained("someone/oils", "cpu")(make_image(), "monet", **options)
    assert actual.tobytes() == multi_step_stylizer(make_image(), "monet", **options).tobytes()
    assert not model_hub.requests


def test_revision_selects_the_commit(model_hub):
    assert Stylizer.from_pretrained("someone/oils", "cpu", revision="v2").check().steps == 77
    assert {path.split("/")[4] for path in model_hub.requests if path.endswith(".safetensors")} == {SECOND}
    assert Stylizer.from_pretrained("someone/oils", "cpu", revision="v2", local_files_only=True).check().steps == 77
    with pytest.raises(SfumatoError, match="HTTP 404"):
        Painter.from_pretrained("someone/oils", "cpu", revision="v3")
    with pytest.raises(SfumatoError, match="applies only to a hub id"):
        Stylizer.from_pretrained("style", "cpu", revision="v2")


def test_local_files_only_covers_the_third_party_networks(hub):
    with pytest.raises(SfumatoError, match=r"t5-small.*not cached"):
        Painter.from_pretrained("cascade", "cpu", local_files_only=True)
    with pytest.raises(SfumatoError, match="not cached"):
        Stylizer.from_pretrained("style", "cpu", local_files_only=True).prepare("monet", quality="best")
    assert not hub.requests


def test_download_command_makes_a_model_usable_offline(hub, cli, paint_fixtures, monkeypatch):
    """The model and its text encoder are both in the stand-in repository, each under its own file names."""
    files = {path.name: path.read_bytes() for name in ("cascade", "t5") for path in (paint_fixtures / name).iterdir()}
    config = (
        (paint_fixtures / "cascade" / "config.json").read_text().replace(str(paint_fixtures / "t5"), "someone/oils")
    )
    t5_config = json.loads((paint_fixtures / "t5" / "config.json").read_text())
    hub.commits[FIRST] = files | {"config.json": json.dumps(t5_config | json.loads(config)).encode()}
    assert cli("download", "someone/oils").out == f"{constants.HF_HUB_CACHE}\n"
    assert {path.rpartition("/")[2] for path in hub.requests} >= {"base.safetensors", "model.safetensors"}
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("paint", "snow", "--model", "someone/oils").out == "snow-0.png\n"
    assert not hub.requests
