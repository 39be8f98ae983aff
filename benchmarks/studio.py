"""Time the studio in headless Chromium, from the move of a slider to the image on the page."""

import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from PIL import ImageOps
from playwright.sync_api import expect, sync_playwright
from timing import SFUMATO, build_parser

from sfumato.media.reading import read_opaque_image

MOVE_SLIDER_SCRIPT = """([slider, value]) => new Promise((resolve) => {
  const root = document.querySelector("#viewer .host").shadowRoot, startTime = performance.now(), times = [];
  root.querySelector("#after").onload = () => {
    times.push((performance.now() - startTime) / 1000);
    if (root.querySelector("#status").textContent.includes("Preview of")) resolve([times[0], times.at(-1)]);
  };
  slider.value = value;
  slider.dispatchEvent(new Event("input", { bubbles: true }));
})"""
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

parser = build_parser(__doc__)
parser.add_argument("photo")
arguments = parser.parse_args()

command = [*SFUMATO, "studio", "--port", "0", "--no-browser", "--device", arguments.device]
with (
    subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    sync_playwright() as playwright,
    tempfile.TemporaryDirectory() as directory,
):
    try:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS).new_page()
        page.goto(server.stdout.readline().split()[4])
        page.locator("#styles").get_by_role("button", name="monet", exact=True).click()
        for width, height in ((512, 512), (6000, 4000)):
            ImageOps.fit(read_opaque_image(arguments.photo), (width, height)).save(
                path := Path(directory) / f"{width}.jpg"
            )
            page.locator(".viewer-column input[type=file]").first.set_input_files(path)
            expect(page.locator("#viewer #status")).to_contain_text(f"Preview of {width}", timeout=60_000)
            for name, values in (("Style", (2, 4, 3)), ("Content", (0.5, 1.5, 1))):
                slider = page.get_by_label(f"range slider for {name}", exact=True).element_handle()
                draft, final = map(
                    statistics.median,
                    zip(*(page.evaluate(MOVE_SLIDER_SCRIPT, [slider, value]) for value in values), strict=True),
                )
                print(
                    f"{width} x {height}, {name} slider: first image {draft:.2f} s, finished preview {final:.2f} s",
                    flush=True,
                )
    finally:
        server.terminate()
