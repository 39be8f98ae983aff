"""End-to-end tests of the studio: one server process, driven by headless Chromium."""

import base64
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from sfumato.app.studio.guard import AccessGuard
from sfumato.app.studio.session import SessionStore
from sfumato.media.reading import read_image
from sfumato.media.writing import read_metadata, write_image
from sfumato.storage.model_directory import BUNDLED

TIMEOUT_MS = 60_000
PASSWORD = "sésame"
PAINT_STEPS = 2
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
JPEG_TOLERANCE = 4  # mean absolute error of a preview, in levels of 255
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server whose working directory holds a copy of the model `paint` that samples in `PAINT_STEPS` steps."""
    directory = tmp_path_factory.mktemp("studio")
    config_path = shutil.copytree(BUNDLED / "paint", directory / "paint") / "config.json"
    config_path.write_text(re.sub(r'"steps": ?\d+', f'"steps": {PAINT_STEPS}', config_path.read_text()))
    command = [sys.executable, "-m", "sfumato", "studio", "--port", "0", "--no-browser", "--device", "cpu"]
    options = {"cwd": directory, "env": os.environ | {"TMPDIR": str(directory), "SFUMATO_PASSWORD": PASSWORD}}
    with (
        (log_path := directory / "stderr.txt").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, **options) as process,
    ):
        try:
            url = re.search(r"http://\S+", process.stdout.readline())
            assert url, log_path.read_text()
            yield SimpleNamespace(url=url[0], directory=next(directory.glob("sfumato-*")), log_path=log_path)
        finally:
            process.terminate()
    assert not list(directory.glob("sfumato-*"))  # shutdown removes the files


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("the studio's tests need chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def context(browser):
    """One context, so that its pages share the HTTP cache."""
    viewport, credentials = {"width": 1000, "height": 1400}, {"username": "me", "password": PASSWORD}
    context = browser.new_context(viewport=viewport, http_credentials=credentials, reduced_motion="reduce")
    context.set_default_timeout(TIMEOUT_MS)
    return context


class StudioPage:
    def __init__(self, page):
        self.page, self.locate = page, page.locator
        self.command = page.locator("#command textarea")

    def get_button(self, name, parent="body"):
        return self.locate(parent).get_by_role("button", name=name, exact=True)

    def open_photo(self, path):
        self.locate(".viewer-column input[type=file]").first.set_input_files(path)

    def select_style(self, name):
        self.get_button(name, "#styles").click()

    def upload_painting(self, path):
        self.page.get_by_role("tab", name="Your paintings").click()
        self.locate("#paintings input[type=file]").set_input_files(path)

    def set_slider(self, label, value):
        self.page.get_by_label(f"range slider for {label}", exact=True).fill(str(value))

    def choose_option(self, label, option):
        self.page.get_by_label(label, exact=True).click()
        self.page.get_by_role("option", name=option).click()
        self.page.get_by_role("option").first.wait_for(state="detached")  # the list fades out

    def drag_pointer(self, start, end, viewer="#viewer"):
        """Drag between two points, given as fractions of the viewer's image."""
        stage = self.locate(f"{viewer} #stage.editing")
        box = stage.bounding_box()
        source, target = ({"x": x * box["width"], "y": y * box["height"]} for x, y in (start, end))
        stage.drag_to(stage, source_position=source, target_position=target)

    def wait_for_preview(self, pattern):
        """Return the final preview, once the command matches the regular expression `pattern`."""
        expect(self.command).to_have_value(re.compile(pattern))
        expect(self.locate("#viewer #status")).to_contain_text("Preview of")
        url = self.locate("#viewer #after").get_attribute("src")
        return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))

    def wait_for_error(self, message):
        """Check that the page shows `message`, and no preview, command or export."""
        expect(self.locate("#viewer #message")).to_contain_text(message)
        expect(self.locate("#viewer #after")).to_have_attribute("src", re.compile("display.png$"))
        expect(self.command).to_have_value("")
        expect(self.get_button("Export PNG")).to_be_disabled()

    def download_files(self, parent):
        """Save the files below the selector `parent` in the working directory, and return the last path."""
        links = self.locate(f"{parent} a[download]")
        expect(links.first).to_be_visible()
        for link in links.all():
            with self.page.expect_download() as download:
                link.click()
            download.value.save_as(download.value.suggested_filename)
        return Path(download.value.suggested_filename)

    def export_image(self):
        self.get_button("Export PNG").click()
        return self.download_files("#download")

    def run_command(self, cli):
        """Run the displayed command, and return its output image."""
        arguments = shlex.split(self.command.input_value())
        result = cli(*arguments[1:], "--device", "cpu")
        assert result.status == 0, result.err
        return read_image(arguments[-1])


@pytest.fixture
def open_page(context, server, tmp_path, monkeypatch):
    """Each test also checks that there is no script error, no server traceback and no request to another host."""
    monkeypatch.chdir(tmp_path)
    urls, errors, log_offset = [], [], len(server.log_path.read_text())

    def open_page(photo, style):
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.goto(server.url)
        page.get_by_text("The command that reproduces").click()
        studio = StudioPage(page)
        studio.set_slider("Brush", 4)  # the smallest canvas
        studio.open_photo(photo)
        studio.select_style(style)
        return studio

    yield open_page
    for page in context.pages:
        page.close()
    assert not errors
    assert "Traceback" not in server.log_path.read_text()[log_offset:]
    assert all(url.startswith((server.url, "data:", "blob:")) for url in urls)


@pytest.fixture
def photo(example, tmp_path):
    """A small JPEG with an EXIF rotation, whose name needs quoting in a shell."""
    exif, image = Image.Exif(), Image.open(example).resize((192, 128)).rotate(90, expand=True)
    exif[ExifTags.Base.Orientation] = 6
    image.save(path := tmp_path / "-my cat's $1!.jpg", exif=exif, quality=95)
    return path


def test_preview_export_and_command_agree(open_page, photo, cli, mean_absolute_error, make_image, tmp_path):
    studio = open_page(photo, "monet")
    studio.wait_for_preview("--style monet --brush")
    studio.page.get_by_label("Blend the next style").check()
    (tmp_path / "elsewhere").mkdir()
    make_image().save(painting := tmp_path / "elsewhere" / photo.name)  # the photo's name, and not in its directory
    studio.upload_painting(painting)
    studio.set_slider("Weight 2", 3)
    blended = studio.wait_for_preview(r"--style monet --style my-cat-s-1-\w+\.jpg:3 ")
    studio.download_files("#required-files")
    assert mean_absolute_error(studio.run_command(cli), blended) < JPEG_TOLERANCE

    studio.get_button("Mask", "#style-1").click()
    studio.drag_pointer((0.2, 0.1), (0.2, 0.9))
    masked = studio.wait_for_preview(r"--style monet --style \S+\.jpg --mask \S+ --brush")
    assert mean_absolute_error(masked, blended) > JPEG_TOLERANCE
    expect(studio.page.get_by_label("range slider for Weight 2")).to_be_hidden()  # it is the only masked style

    studio.get_button("Crop", "#style-1").click()
    expect(studio.locate("#viewer #hint")).to_contain_text("rectangle")
    studio.drag_pointer((0.9, 0.7), (0.5, 0.1))
    expect(studio.command).to_have_value(re.compile("--crop 0.5,0.1,0.9,0.7 "))
    studio.get_button("Done").click()
    expect(studio.locate("#viewer #hint")).to_be_hidden()
    assert studio.wait_for_preview("--crop") != masked
    studio.get_button("Brush where to keep detail").click()
    expect(studio.locate("#viewer #hint")).to_contain_text("faces")
    studio.drag_pointer((0.6, 0.1), (0.6, 0.9))
    studio.set_slider("Strength", 0.8)
    preview = studio.wait_for_preview("--strength 0.8 --brush 4 --detail-mask ")
    exported = read_image(studio.export_image())
    assert exported.size == (192, 128)
    assert mean_absolute_error(exported, preview) < JPEG_TOLERANCE
    studio.download_files("#required-files")
    for _ in range(2):
        assert mean_absolute_error(studio.run_command(cli), exported) < 0.1


def test_invalid_value_replaces_preview_and_command(open_page, photo):
    studio = open_page(photo, "ink")
    studio.wait_for_preview("ink")
    expect(studio.page.get_by_label("range slider for Weight 1")).to_be_hidden()
    style_field, seed_field = studio.page.get_by_label("number input for Style"), studio.page.get_by_label("Seed")
    for text, message in (("", "got an empty field"), ("99", "got 99")):
        style_field.fill(text)
        studio.wait_for_error(message)
    style_field.blur()  # the slider clamps its value
    studio.wait_for_preview(f"--style-scale {style_field.get_attribute('max')} ")
    assert read_metadata(studio.export_image())["style_scale"] == float(style_field.input_value())
    for text, message in (("", "got an empty field"), ("-1", "Seed must be an integer from 0"), ("1.5", "got 1.5")):
        seed_field.first.fill(text)
        studio.wait_for_error(message)
    expect(studio.locate("#download")).to_be_hidden()
    seed_field.first.fill("3")

    studio.page.get_by_label("Blend the next style").check()
    studio.select_style("klee")
    studio.set_slider("Weight 2", 2)
    studio.set_slider("Weight 1", 0)
    studio.wait_for_preview(r"jpg' --style klee --style-scale")  # a lone style has no weight
    studio.set_slider("Weight 2", 0)
    studio.wait_for_error("weight above 0")
    studio.get_button("Remove", "#style-0").click()
    studio.wait_for_preview(r"jpg' --style klee --style-scale")
    expect(studio.locate("#styles [aria-pressed=true]")).to_have_text(["klee"])
    studio.get_button("Remove", "#style-0").click()
    studio.wait_for_error("Select a style.")
    expect(studio.locate("#styles [aria-pressed=true]")).to_have_count(0)


def test_grid_and_export_follow_the_inputs(open_page, photo, stylizer, mean_absolute_error, make_image):
    studio = open_page(photo, "kirchner")
    for label, value in [("Style", 6), ("Brush", 3), ("Content", 0.5), ("Style", 1), ("Content", 1), ("Brush", 4)]:
        studio.set_slider(label, value)
    preview = studio.wait_for_preview("--style-scale 1 --brush 4")
    assert mean_absolute_error(preview, stylizer(photo, "kirchner", style_scale=1, brush=4)) < JPEG_TOLERANCE
    studio.page.get_by_label("Compare with the photo").first.fill("40")
    expect(studio.locate("#viewer #before")).to_have_css("clip-path", "inset(0px 60% 0px 0px)")
    studio.page.get_by_text("Guidance grid").click()
    studio.page.get_by_role("button", name="Paint the grid").click()
    expect(studio.locate("#grid .progress-text")).to_be_visible()
    expect(grid := studio.locate("#grid img")).to_be_visible()
    box = grid.bounding_box()
    grid.click(position={"x": 0.85 * box["width"], "y": 0.2 * box["height"]})
    studio.wait_for_preview("--content-scale 0.5 --style-scale 5")
    expect(grid).to_be_visible()
    studio.export_image()
    studio.select_style("ink")
    studio.wait_for_preview("ink")
    expect(studio.locate("#grid")).to_be_hidden()
    expect(studio.locate("#download")).to_be_hidden()
    studio.export_image()
    make_image().save("other.png")
    studio.open_photo("other.png")
    studio.wait_for_preview("other.png")
    expect(studio.locate("#download")).to_be_hidden()


def test_mask_survives_a_new_style_and_erase_is_reset(open_page, photo, make_image):
    studio = open_page(photo, "ink")
    studio.get_button("Mask", "#style-0").click()
    studio.drag_pointer((0.2, 0.1), (0.2, 0.9))
    studio.wait_for_preview("--mask")
    mask_name = re.search(r"--mask (\S+)", studio.command.input_value())[1]
    studio.locate("#viewer #erase").check()
    studio.select_style("klee")
    expect(studio.locate(".toast-body")).to_contain_text("The masks were kept")
    studio.wait_for_preview(f"--style klee --mask {mask_name}")
    studio.get_button("Mask", "#style-0").click()
    expect(studio.locate("#viewer #hint")).to_contain_text("klee")
    expect(studio.locate("#viewer #erase")).not_to_be_checked()
    studio.drag_pointer((0.8, 0.1), (0.8, 0.9))
    studio.wait_for_preview(f"--mask (?!{mask_name})")
    mask = Image.open(studio.download_files("#required-files")).convert("L")
    assert [mask.getpixel((int(x * 192), 64)) > 127 for x in (0.2, 0.5, 0.8)] == [True, False, True]
    make_image().save("other.png")
    studio.open_photo("other.png")
    expect(studio.locate(".toast-body").filter(has_text="masks of the previous photo")).to_be_visible()
    studio.wait_for_preview("other.png --style klee --brush")


def test_paint_controls_variations_and_result_as_style(open_page, photo, painter, mean_absolute_error):
    studio, prompt = open_page(photo, "ink"), "a stormy sea & sky"
    studio.page.get_by_role("tab", name="Paint", exact=True).click()
    for label, text in {"What to paint": prompt, "What to avoid": "boats", "First seed": "7", "Size": "9x9"}.items():
        studio.page.get_by_role("textbox", name=label).or_(studio.page.get_by_role("spinbutton", name=label)).fill(text)
    studio.get_button("Paint").last.click()
    expect(studio.locate(".toast-body")).to_contain_text("got 9x9")
    studio.page.get_by_role("textbox", name="Size").fill("")
    studio.choose_option("Aspect ratio", "4:3")
    studio.choose_option("Manner", "Last style of the Stylize tab")
    studio.get_button("Paint").last.click()
    expect(studio.get_button("Variations of seed 7")).to_be_visible()
    chosen = studio.download_files("#results > :first-child")
    expected = painter(prompt, seed=7, negative_prompt="boats", aspect="4:3", style="ink", steps=PAINT_STEPS)
    assert mean_absolute_error(read_image(chosen), expected) < 2

    studio.choose_option("Aspect ratio", "Default")
    studio.choose_option("Manner", "Default")
    studio.get_button("Variations of seed 7").click()
    expect(studio.get_button("Variations of seed 11")).to_be_visible()
    metadata = read_metadata(studio.download_files("#results > :first-child"))
    assert (metadata["image"], metadata["seed"], metadata["strength"]) == (chosen.name, 11, 0.6)

    studio.locate("#initial-image input[type=file]").set_input_files(photo)
    expect(studio.locate("#paint-viewer #stage")).to_have_css("aspect-ratio", "192 / 128")
    studio.get_button("Mask", "#initial-image").click()
    studio.drag_pointer((0.1, 0.1), (0.1, 0.9), "#paint-viewer")
    studio.set_slider("Repaint strength", 1)
    studio.get_button("Next seeds").click()
    studio.get_button("Use seed 16 as style").click()
    studio.wait_for_preview("a-stormy-sea-sky-16")
    inpainted, original = (
        np.asarray(read_image(studio.download_files("#required-files"))),
        np.asarray(read_image(photo)),
    )
    assert np.array_equal(inpainted[:, 64:], original[:, 64:])
    assert mean_absolute_error(inpainted[:, 12:26], original[:, 12:26]) > 2
    studio.page.get_by_role("tab", name="From words").click()
    studio.page.get_by_label("Describe a painting").fill("snow")
    studio.get_button("Use it").click()
    studio.wait_for_preview("snow-0")


def test_bad_upload_and_cancelled_export_keep_the_state(open_page, make_image, mean_absolute_error, server):
    cutout = make_image()
    cutout.putalpha(Image.linear_gradient("L").resize(cutout.size))
    write_image(cutout, "good.heic")
    studio = open_page("good.heic", "ink")
    expected = studio.wait_for_preview("ink")
    assert mean_absolute_error(expected.getchannel("A"), cutout.getchannel("A")) < 2
    script = "() => { const data = new DataTransfer(); data.items.add(new File(['text'], 'bad.jpg')); return data; }"
    studio.locate("#viewer .frame").dispatch_event("drop", {"dataTransfer": studio.page.evaluate_handle(script)})
    expect(toast := studio.locate(".toast-body")).to_contain_text("bad.jpg is not an image")
    assert server.directory.name not in toast.inner_text()
    with Path("huge.png").open("wb") as file:
        file.truncate(201 * 2**20)
    studio.open_photo("huge.png")
    expect(toast.filter(has_text="200")).to_be_visible()
    assert mean_absolute_error(studio.wait_for_preview("good.heic --style ink"), expected) == 0

    make_image(size=(2400, 1600)).save("large.jpg")
    studio.open_photo("large.jpg")
    studio.set_slider("Brush", 0)
    expect(studio.command).to_have_value(re.compile("large.jpg --style ink --brush 0"))
    studio.get_button("Export PNG").click()
    studio.get_button("Cancel").click()
    expect(studio.locate("#download")).to_be_hidden()
    studio.set_slider("Brush", 4)
    studio.open_photo("good.heic")
    studio.wait_for_preview("good.heic --style ink --brush 4")
    studio.export_image()  # queued behind the cancelled export
    assert not list(server.directory.rglob("large-painted*"))


def test_session_survives_a_dropped_connection_and_ends_when_its_tab_closes(open_page, server, make_image):
    make_image(size=(90, 60)).save("closed.png")
    make_image(size=(60, 90)).save("kept.png")
    closed, kept = open_page("closed.png", "ink"), open_page("kept.png", "klee")
    assert (closed.wait_for_preview("ink").size, kept.wait_for_preview("klee").size) == ((90, 60), (60, 90))
    assert list(server.directory.rglob("closed.png"))
    closed.page.goto("about:blank")
    kept.get_button("Mask", "#style-0").click()
    kept.drag_pointer((0.2, 0.1), (0.2, 0.9))
    kept.wait_for_preview("--mask")
    kept.page.evaluate("window.stop()")  # aborts every open connection
    kept.set_slider("Brush", 3)
    expected = kept.wait_for_preview("--mask .* --brush 3")

    kept.page.route("**/queue/data*", lambda route: route.abort(), times=1)
    with kept.page.expect_event("load"):  # Gradio reloads the page when it reconnects
        kept.get_button("Done").click()
    kept.page.get_by_text("The command that reproduces").click()
    assert kept.wait_for_preview("kept.png --style klee --mask .* --brush 3") == expected
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while any("closed.png" in names for _, _, names in os.walk(server.directory)):
        assert time.monotonic() < deadline
        kept.page.wait_for_timeout(200)
    assert read_image(kept.export_image()).size == (60, 90)


GET_CONTRAST_RATIOS = """() => {
  const getLuminance = (color) => color.match(/[\\d.]+/g).slice(0, 3)
    .map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
  const getBackground = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? getBackground(element.parentElement) : color;
  };
  return [...document.querySelectorAll("button:enabled")].filter((button) => button.innerText.trim()).map((button) => {
    const ratio = getLuminance(getComputedStyle(button).color) / getLuminance(getBackground(button));
    return [Math.max(ratio, 1 / ratio), button.innerText];
  });
}"""


def test_layout_fits_a_phone_and_buttons_are_legible(open_page, make_image):
    make_image(size=(60, 90)).save("portrait.png")
    studio = open_page("portrait.png", "ink")
    studio.wait_for_preview("ink")
    studio.page.add_style_tag(content="* { transition: none !important; }")
    for _ in ("light", "dark"):
        ratios = studio.page.evaluate(GET_CONTRAST_RATIOS)
        assert "Export PNG" in [text for _, text in ratios]
        assert min(ratios)[0] >= 4.5, min(ratios)
        studio.page.evaluate("document.body.classList.toggle('dark')")
    studio.page.set_viewport_size({"width": 375, "height": 667})
    studio.export_image()
    studio.command.scroll_into_view_if_needed()
    studio.page.get_by_label("range slider for Content").evaluate("slider => slider.scrollIntoView({block: 'center'})")
    viewer = studio.locate("#viewer").bounding_box()
    assert (viewer["y"], viewer["height"] < 0.4 * 667) == (0, True)
    expect(studio.get_button("Export PNG")).not_to_be_in_viewport()
    assert studio.page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize(("device", "expected"), [("mps", 1), ("cpu", 2)])
def test_one_thread_at_a_time_uses_mps(device, expected, tmp_path):
    stylizer = SimpleNamespace(runtime=SimpleNamespace(device=torch.device(device)), check=None)
    store, barrier = SessionStore(stylizer, tmp_path, ""), threading.Barrier(2)

    def count_concurrent_threads(_):
        with store.acquire_stylizer(), suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=0.3 if device == "mps" else 60)
            return 2
        return 1

    with ThreadPoolExecutor(2) as pool:
        assert max(pool.map(count_concurrent_threads, range(2))) == expected


def test_server_rejects_other_files_routes_and_origins(server):
    (outside := server.directory.parent / "private.txt").write_text("private")
    with httpx.Client(base_url=server.url, auth=("me", PASSWORD), trust_env=False) as client:
        config = client.get("config").json()
        assert (config["analytics_enabled"], server.url.startswith("http://127.0.0.1:")) == (False, True)
        for path in (
            f"file={outside}",
            f"file={server.directory}/%2E%2E/private.txt",
            f"file={server.url}config",
            f"proxy={server.url}",
            "deep_link",
        ):
            assert client.get(f"gradio_api/{path}").status_code == 404
        assert client.post("gradio_api/upload", headers={"Origin": "http://other.example"}).status_code == 403


def test_non_loopback_host_requires_a_password(cli, monkeypatch):
    monkeypatch.delenv("SFUMATO_PASSWORD", raising=False)
    result = cli("studio", "--host", "0.0.0.0", "--no-browser")
    assert (result.status, "needs a password" in result.err) == (1, True)


def test_password_protects_every_route(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        assert {client.get(path).status_code for path in ("", "config", "theme.css")} == {401}
        assert client.get("config", auth=("me", "wrong")).status_code == 401


@pytest.mark.parametrize(("host", "expected"), [("localhost", 200), ("127.0.0.1:7860", 200), ("other.example", 403)])
def test_without_a_password_only_loopback_hosts_are_accepted(host, expected, tmp_path):
    client = TestClient(AccessGuard(PlainTextResponse("page"), tmp_path, None))  # in-process: it opens no socket
    assert client.get("/", headers={"Host": host}).status_code == expected
