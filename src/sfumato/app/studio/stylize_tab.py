"""The handlers that change the photo, the styles and the masks of a session."""

import functools
import html
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from sfumato.app.studio.controls import Controls
from sfumato.app.studio.events import SLOW_QUEUE, Event, Handler, Updates, register_handler
from sfumato.app.studio.outputs import Outputs
from sfumato.app.studio.session import MAX_STYLES, EditorTarget, SelectedStyle, SessionStore
from sfumato.app.studio.viewer import decode_mask
from sfumato.errors import SfumatoError
from sfumato.media.writing import write_image
from sfumato.pipelines.prompts import slugify
from sfumato.storage.catalog import read_credits
from sfumato.storage.style_file import Style


class StylizeTab:
    """Builds the tab. `revision` is a hidden text field whose change triggers a new preview."""

    def __init__(self, store: SessionStore, revision: Any) -> None:
        self.store, self.revision, self.controls = store, revision, Controls(store.check_options())
        controls = self.controls
        Outputs(store, controls, revision)
        self.register_change(controls.photo.upload, self._open_photo, [controls.photo])
        self.register_change(controls.picker.select, self._select_built_in, trigger_mode="multiple")
        uploaded = self.register_change(controls.paintings.upload, self._select_uploads, [controls.paintings])
        uploaded.then(None, None, controls.paintings, js="() => null")
        inputs = [controls.prompt, controls.settings["seed"]]
        self.register_change(
            controls.prompt.submit, self._select_prompt, inputs, show_progress_on=controls.prompt, **SLOW_QUEUE
        )
        self.register_change(controls.viewer.edit, self._apply_edit, trigger_mode="multiple")
        toggle_detail_mask = functools.partial(self._toggle_editor, EditorTarget("detail_mask"))
        self.register_change(controls.detail_mask.click, toggle_detail_mask)
        for index, row in enumerate(controls.rows):
            self.register_change(row.mask.click, functools.partial(self._toggle_editor, EditorTarget("mask", index)))
            self.register_change(row.crop.click, functools.partial(self._toggle_editor, EditorTarget("crop", index)))
            self.register_change(row.remove.click, functools.partial(self._remove_style, index))

    def register_change(
        self, listener: Any, handler: Handler, inputs: Sequence[Any] = (), outputs: Sequence[Any] = (), **options: Any
    ) -> Any:
        """Register a handler that changes the session; the style list and the preview are then updated."""
        controls = self.controls

        def apply_change(event: Event) -> Updates:
            updates = handler(event) | controls.get_view_updates(event.session)
            for selected, row in zip(event.session.styles, controls.rows, strict=False):
                updates[row.weight] |= {"value": selected.weight}
            return updates | {self.revision: secrets.token_hex(8)}

        outputs = [self.revision, *controls.view_outputs, *outputs]
        return register_handler(self.store, listener, apply_change, [controls.blend, *inputs], outputs, **options)

    def select_files(self, event: Event, paths: Sequence[Path]) -> Updates:
        """Select the paintings or `.style` files at `paths`, which belong to the session."""
        selected = []
        for path in paths[: MAX_STYLES + 1]:
            with self.store.acquire_stylizer() as stylizer:
                style = stylizer.encode_style(path)
            selected.append(SelectedStyle(path.name, style, event.session.copy_with_hashed_name(path)))
        return self._select_styles(event, selected)

    def _select_styles(self, event: Event, new_styles: list[SelectedStyle]) -> Updates:
        """Append to a blend, or else replace the styles. If a mask exists, only the last style is replaced."""
        session, kept = event.session, []
        if event.values[self.controls.blend]:
            kept = session.styles
        elif any(selected.mask for selected in session.styles):
            *kept, last = session.styles
            new_styles[0] = replace(new_styles[0], weight=last.weight, mask=last.mask)
        if len(kept) + len(new_styles) > MAX_STYLES:
            raise SfumatoError(f"the studio blends at most {MAX_STYLES} styles")
        session.styles, session.editor = kept + new_styles, None
        if not event.values[self.controls.blend] and any(selected.mask for selected in session.styles):
            gr.Info(html.escape(f"{new_styles[0].label} replaced the last style. The masks were kept."))
        return {}

    def _select_built_in(self, event: Event) -> Updates:
        name = list(read_credits())[event.data["index"]]
        return self._select_styles(event, [SelectedStyle(name, Style.built_in(name))])

    def _select_uploads(self, event: Event) -> Updates:
        paths = [event.session.take_upload(upload) for upload in event.values[self.controls.paintings] or []]
        return self.select_files(event, paths) if paths else {}

    def _select_prompt(self, event: Event) -> Updates:
        prompt, seed = event.values[self.controls.prompt], event.read_value(self.controls.settings["seed"])
        with self.store.acquire_stylizer() as stylizer:
            painting = stylizer.painter(prompt, seed=seed)
        write_image(painting, path := event.session.create_path(f"{slugify(prompt)}-{seed}.png"))
        return self.select_files(event, [path])

    def _open_photo(self, event: Event) -> Updates:
        session = event.session
        session.photo, session.editor = session.load_image(session.take_upload(event.values[self.controls.photo])), None
        if session.detail_mask or any(selected.mask for selected in session.styles):
            gr.Info("The masks of the previous photo were removed.")
        session.detail_mask = None
        session.styles = [replace(selected, mask=None) for selected in session.styles]
        return {}

    def _remove_style(self, index: int, event: Event) -> Updates:
        session = event.session
        session.styles, session.editor = session.styles[:index] + session.styles[index + 1 :], None
        return {}

    def _toggle_editor(self, target: EditorTarget, event: Event) -> Updates:
        session = event.session
        if not session.photo or (target.kind != "detail_mask" and target.style_index >= len(session.styles)):
            raise SfumatoError("open a photo and select a style first")
        session.editor = None if session.editor == target else target
        return {}

    def _apply_edit(self, event: Event) -> Updates:
        session, target = event.session, EditorTarget(*event.data["target"])
        if target != session.editor:
            return {}
        if target.kind == "crop":
            session.update_style(target.style_index, crop=event.data["crop"] and tuple(event.data["crop"]))
        elif target.kind == "detail_mask":
            session.detail_mask = session.save_mask(decode_mask(event.data["mask"]))
        else:
            session.update_style(target.style_index, mask=session.save_mask(decode_mask(event.data["mask"])))
        return {}
