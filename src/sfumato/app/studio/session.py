"""Server-side state of each browser tab: its photo, styles, masks and temporary files."""

import contextlib
import itertools
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from PIL import Image

from sfumato.errors import SfumatoError
from sfumato.media.files import compute_digest, hash_file
from sfumato.media.reading import read_image
from sfumato.media.sizes import Size, scale_to_longer_side
from sfumato.media.writing import write_image
from sfumato.pipelines.masks import Layer
from sfumato.pipelines.options import Options
from sfumato.pipelines.prompts import slugify
from sfumato.pipelines.stylizer import Stylizer
from sfumato.progress import ProgressCallback
from sfumato.storage.style_file import CropBox, Style

MAX_STYLES = 4
MAX_SESSIONS = 16
DISPLAY_SIDE = 1024  # maximum longer side of an image on the page
CLOSE_TIMEOUT_SECONDS = 15  # a tab that reloads within this time keeps its session

Upload = dict[str, str]  # the browser's payload; Gradio's preprocessing would drop characters from the file name


@dataclass(frozen=True)
class DisplayImage:
    """A decoded image file, with a copy of at most `DISPLAY_SIDE` pixels for the page."""

    path: Path
    content_hash: str
    image: Image.Image = field(compare=False, repr=False)
    display_path: Path
    display_size: Size


@dataclass(frozen=True)
class SelectedStyle:
    """One row of the style list. `file` is None for a built-in style."""

    label: str
    style: Style = field(compare=False, repr=False)
    file: Path | None = None
    weight: float = 1.0
    mask: Path | None = None
    crop: CropBox | None = None


@dataclass(frozen=True)
class StylizeRequest:
    """Validated inputs. The preview, the export, the grid and the command are all computed from one of these."""

    photo: DisplayImage
    styles: tuple[SelectedStyle, ...]
    options: Options

    def get_layers(self) -> list[Layer]:
        return [Layer(selected.style, selected.weight, selected.mask, selected.crop) for selected in self.styles]


class EditorTarget(NamedTuple):
    """The value that dragging in the viewer edits."""

    kind: Literal["mask", "crop", "detail_mask"]
    style_index: int = 0


@dataclass
class PaintState:
    """The state of the Paint tab: the initial image with its mask, and the (seed, path) of each result."""

    image: DisplayImage | None = None
    mask: Path | None = None
    is_editing: bool = False
    results: list[tuple[int, Path]] = field(default_factory=list)

    def set_image(self, image: DisplayImage | None) -> None:
        self.image, self.mask, self.is_editing = image, None, False

    def get_result_path(self, index: int) -> Path:
        if index >= len(self.results):
            raise SfumatoError("this tab's session has expired: paint again")
        return self.results[index][1]


class SupersededError(Exception):
    """Raised by a progress callback to stop a request that was cancelled or replaced."""


class RequestCounter:
    """Numbers the requests of one kind, so that a running request stops when a newer one is submitted."""

    _ids = itertools.count(1)  # shared, so that ids still increase after a tab's session is evicted

    def __init__(self) -> None:
        self.latest_id = 0
        self._pending: StylizeRequest | None = None

    def submit_request(self, request: StylizeRequest | None) -> None:
        """Supersede the earlier requests. None only cancels them."""
        self.latest_id, self._pending = next(self._ids), request

    def start_request(self, progress: ProgressCallback) -> tuple[int, StylizeRequest, ProgressCallback]:
        """Return the pending id and request, and a wrapper of `progress` that raises once a newer one is submitted."""
        request_id, request, self._pending = self.latest_id, self._pending, None
        if request is None:
            raise SupersededError

        def report_progress(fraction: float) -> None:
            if request_id != self.latest_id:
                raise SupersededError
            progress(fraction)

        return request_id, request, report_progress


class SessionState:
    """The state of one browser tab. Its files are in a temporary directory below `root`."""

    def __init__(self, root: Path) -> None:
        self._root, self._directory = root, tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True)
        self.photo: DisplayImage | None = None
        self.styles: list[SelectedStyle] = []
        self.detail_mask: Path | None = None
        self.editor: EditorTarget | None = None
        self.settings: dict[Any, Any] = {}  # the last values by component, restored after a reload
        self.request: StylizeRequest | None = None  # None while the inputs are incomplete or invalid
        self.previews, self.exports, self.grids = RequestCounter(), RequestCounter(), RequestCounter()
        self.grid_size = (1, 1)
        self.paint = PaintState()

    def create_path(self, name: str) -> Path:
        """Return a path with the file name `name`, in a new directory whose name cannot be guessed."""
        return Path(tempfile.mkdtemp(dir=self._directory.name)) / name

    def take_upload(self, upload: Upload) -> Path:
        """Move an upload from Gradio's cache, which all sessions share, into this session. Return its path."""
        path, name = Path(upload["path"]).resolve(), Path(upload["orig_name"]).name
        if path.parent.parent != self._root or not path.is_file():
            raise SfumatoError(f"the upload of {name} is incomplete: upload it again")
        return Path(shutil.move(path, self.create_path(name)))

    def copy_with_hashed_name(self, path: Path) -> Path:
        """Copy a file that the command refers to. Its hashed name cannot collide with another file of the user."""
        name = f"{slugify(path.stem)}-{hash_file(path)[:6]}{path.suffix.lower() if path.suffix[1:].isalnum() else ''}"
        return Path(shutil.copy(path, self.create_path(name)))

    def load_image(self, path: Path) -> DisplayImage:
        image = read_image(path)
        size = scale_to_longer_side(image.size, min(DISPLAY_SIDE, max(image.size)))
        image.resize(size, Image.Resampling.LANCZOS).save(display_path := self.create_path("display.png"))
        return DisplayImage(path, hash_file(path), image, display_path, size)

    def save_mask(self, mask: Image.Image) -> Path | None:
        """Write a greyscale mask under a hashed name. Return None if it is entirely black."""
        if not mask.getbbox():
            return None
        write_image(mask, path := self.create_path(f"mask-{compute_digest([mask.tobytes()])[:6]}.png"))
        return path

    def update_style(self, index: int, **changes: Any) -> None:
        self.styles[index] = replace(self.styles[index], **changes)

    def close(self) -> None:
        """Cancel the running requests and delete the files."""
        for counter in (self.previews, self.exports, self.grids):
            counter.submit_request(None)
        self._directory.cleanup()


class SessionStore:
    """The sessions by id, and the model that they share. Past `MAX_SESSIONS`, the least recently used is evicted."""

    def __init__(self, stylizer: Stylizer, root: Path, model: str) -> None:
        self.root, self.model, self.check_options, self._stylizer = root, model, stylizer.check, stylizer
        self._sessions, self._lock = OrderedDict[str, SessionState](), threading.Lock()
        self._device_lock = threading.Lock() if stylizer.runtime.device.type == "mps" else contextlib.nullcontext()

    @contextlib.contextmanager
    def acquire_stylizer(self) -> Iterator[Stylizer]:
        """Yield the stylizer. On MPS, which is not thread-safe, one thread holds it at a time."""
        with self._device_lock:
            yield self._stylizer

    def get_session(self, session_id: str) -> SessionState:
        with self._lock:
            if session_id not in self._sessions:
                self._sessions[session_id] = SessionState(self.root)
            self._sessions.move_to_end(session_id)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)[1].close()
            return self._sessions[session_id]

    def transfer_session(self, previous_id: str, session_id: str) -> None:
        """Give a reloaded tab, to which Gradio assigns a new id, its previous session."""
        with self._lock:
            if previous_id in self._sessions and session_id not in self._sessions:
                self._sessions[session_id] = self._sessions.pop(previous_id)

    def close_session(self, session_id: str) -> None:
        with self._lock:
            if session := self._sessions.pop(session_id, None):
                session.close()
