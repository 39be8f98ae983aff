"""The results of the Stylize tab: preview, command, export and guidance grid.

All four are computed from `SessionState.request`. When it changes, results of the previous request leave the page.
"""

from dataclasses import replace
from typing import Any

import gradio as gr
from PIL import Image

from sfumato.app.studio.command import build_command, get_output_stem, list_required_files
from sfumato.app.studio.controls import Controls
from sfumato.app.studio.events import SLOW_QUEUE, Event, Updates, format_error, register_handler
from sfumato.app.studio.session import SessionState, SessionStore, StylizeRequest
from sfumato.app.studio.viewer import encode_data_url
from sfumato.errors import SfumatoError
from sfumato.media.writing import write_image
from sfumato.pipelines.grids import guidance_grid
from sfumato.pipelines.options import Options
from sfumato.progress import ignore_progress

DRAFT_BRUSH = 2.0  # a quarter of the pixels, and of the time
GRID_CONTENT_SCALES, GRID_STYLE_SCALES = (0.5, 1.0, 2.0), (1.0, 2.0, 3.0, 5.0)
PREVIEW_ERRORS = (SfumatoError, RuntimeError, MemoryError)  # torch raises RuntimeError when memory runs out


class Outputs:
    """Registers the handlers of the results. The preview is rendered when a setting or `revision` changes."""

    def __init__(self, store: SessionStore, controls: Controls, revision: Any) -> None:
        self.store, self.controls = store, controls
        outputs = [controls.command, controls.required_files, controls.export, controls.export_row]
        outputs += [controls.download, controls.cancel, controls.grid]

        def register_stages(triggers: list[Any], first: Any, second: Any, result: list[Any], **options: Any) -> None:
            """`first` submits the request in order with other state changes; `second` does the slow work."""
            submitted = register_handler(
                store, gr.on, first, controls.inputs, [*outputs, *controls.view_outputs],
                triggers=triggers, trigger_mode="always_last",
            )  # fmt: skip
            register_handler(store, submitted.then, second, [revision], result, trigger_mode="multiple", **options)

        # An emptied number field fires `input` but not `change`; a slider that clamps its value fires only `change`.
        triggers = [revision.change, controls.settings["seed"].input, *(each.change for each in controls.inputs)]
        queue = {"concurrency_id": "preview", "concurrency_limit": 2}
        register_stages(triggers, self._render_draft, self._render_preview, [controls.viewer], **queue)
        queue = SLOW_QUEUE | {"show_progress_on": controls.download}
        export_outputs = [controls.download, controls.cancel]
        register_stages([controls.export.click], self._submit_export, self._render_export, export_outputs, **queue)
        register_stages(
            [controls.render_grid.click], self._submit_grid, self._render_grid, [controls.grid], **SLOW_QUEUE
        )
        register_handler(store, controls.cancel.click, self._cancel_export, [revision], [controls.export_row])
        scales = [controls.settings["content_scale"], controls.settings["style_scale"]]
        register_handler(store, controls.grid.select, self._apply_grid_cell, [revision], scales)

    def _set_request(self, session: SessionState, request: StylizeRequest | None) -> Updates:
        """Show the command of `request`, and cancel and hide the export and the grid of any other request."""
        controls, previous, session.request = self.controls, session.request, request
        files = [str(path) for path in list_required_files(request)] if request else []
        updates = {
            controls.command: build_command(self.store, request) if request else "",
            controls.required_files: gr.update(value=files or None, visible=bool(files)),
            controls.export: gr.update(interactive=bool(request)),
        }
        if request != previous or not request:
            session.exports.submit_request(None)
            updates[controls.export_row] = gr.update(visible=False)
        if not (request and previous) or _remove_scales(request) != _remove_scales(previous):
            session.grids.submit_request(None)
            updates[controls.grid] = gr.update(value=None, visible=False)
        return updates

    def _render_draft(self, event: Event) -> Updates:
        session, updates = event.session, Updates()
        try:
            request = self.controls.read_request(event)
            updates = self._set_request(session, request)
            session.previews.submit_request(request)
            options = request.options | Options(brush=max(DRAFT_BRUSH, request.options["brush"] or 0))
            with self.store.acquire_stylizer() as stylizer, Image.open(request.photo.display_path) as photo:
                transfer = stylizer.prepare(request.get_layers(), **options)
                draft = transfer(photo, transfer.get_sizes(photo.size)[1])  # at the canvas size: no upscaling
            preview = _describe_preview(2 * session.previews.latest_id, "Draft, refining…", draft)
        except PREVIEW_ERRORS as error:
            updates = self._set_request(session, None)
            session.previews.submit_request(None)
            preview = _describe_preview(2 * session.previews.latest_id, format_error(self.store, error))
        updates |= self.controls.get_view_updates(session)
        updates[self.controls.viewer] |= preview
        return updates

    def _render_preview(self, event: Event) -> Updates:
        request_id, request, progress = event.session.previews.start_request(ignore_progress)
        photo, sequence_number = request.photo, 2 * request_id + 1  # it can finish before the draft of its request
        try:
            with self.store.acquire_stylizer() as stylizer:
                transfer = stylizer.prepare(request.get_layers(), **request.options)
                image = transfer(photo.image, photo.display_size, progress)
        except PREVIEW_ERRORS as error:
            return {self.controls.viewer: _describe_preview(sequence_number, format_error(self.store, error))}
        status = f"Preview of {photo.image.width} \N{MULTIPLICATION SIGN} {photo.image.height} px"
        return {self.controls.viewer: _describe_preview(sequence_number, status, image)}

    def _submit_export(self, event: Event) -> Updates:
        updates = self._set_request(event.session, request := self.controls.read_request(event))
        event.session.exports.submit_request(request)
        visible = (self.controls.export_row, self.controls.cancel)
        return updates | {self.controls.download: None} | {component: gr.update(visible=True) for component in visible}

    def _render_export(self, event: Event) -> Updates:
        _, request, progress = event.session.exports.start_request(event.progress)
        with self.store.acquire_stylizer() as stylizer:
            image = stylizer.prepare(request.get_layers(), **request.options)(request.photo.image, None, progress)
        write_image(image, path := event.session.create_path(f"{get_output_stem(request)}.png"))
        progress(0)  # raises if the request was superseded during the write
        return {self.controls.download: str(path), self.controls.cancel: gr.update(visible=False)}

    def _cancel_export(self, event: Event) -> Updates:
        event.session.exports.submit_request(None)
        return {self.controls.export_row: gr.update(visible=False)}

    def _submit_grid(self, event: Event) -> Updates:
        updates = self._set_request(event.session, request := self.controls.read_request(event))
        event.session.grids.submit_request(_remove_scales(request))
        return updates | {self.controls.grid: gr.update(value=None, visible=True)}

    def _render_grid(self, event: Event) -> Updates:
        _, request, progress = event.session.grids.start_request(event.progress)
        scales = (GRID_CONTENT_SCALES, GRID_STYLE_SCALES)
        with self.store.acquire_stylizer() as stylizer:
            grid = guidance_grid(
                stylizer, request.photo.image, request.get_layers(), *scales, progress, **request.options
            )
        write_image(grid, path := event.session.create_path("grid.jpg"))
        progress(0)
        event.session.grid_size = grid.size
        return {self.controls.grid: str(path)}

    def _apply_grid_cell(self, event: Event) -> Updates:
        (x, y), (width, height), settings = event.data["index"], event.session.grid_size, self.controls.settings
        return {
            settings["content_scale"]: GRID_CONTENT_SCALES[min(y, height - 1) * len(GRID_CONTENT_SCALES) // height],
            settings["style_scale"]: GRID_STYLE_SCALES[min(x, width - 1) * len(GRID_STYLE_SCALES) // width],
        }


def _remove_scales(request: StylizeRequest) -> StylizeRequest:
    return replace(request, options=request.options | Options(content_scale=None, style_scale=None))


def _describe_preview(sequence_number: int, status: str, image: Image.Image | None = None) -> dict[str, Any]:
    """Return a viewer update, which is ignored after one with a higher `sequence_number`. No `image` means an error."""
    return {"preview": {"id": sequence_number, "status": status, "url": image and encode_data_url(image)}}
