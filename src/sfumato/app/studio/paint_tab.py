"""The Paint tab: text-to-image, optionally from an initial image, with variations of each result."""

import functools
from typing import Any

import gradio as gr

from sfumato.app.studio.controls import create_seed_field, create_slider, get_toggle_update
from sfumato.app.studio.events import SLOW_QUEUE, Event, Handler, Updates, register_handler
from sfumato.app.studio.session import PaintState, SessionStore
from sfumato.app.studio.stylize_tab import StylizeTab
from sfumato.app.studio.viewer import build_viewer, decode_mask, describe_mask_editor, get_viewer_state
from sfumato.errors import SfumatoError
from sfumato.media.reading import read_image
from sfumato.media.writing import write_image
from sfumato.pipelines.masks import Layer
from sfumato.pipelines.paint_options import DEFAULT_STRENGTH, Options
from sfumato.pipelines.prompts import slugify
from sfumato.storage.catalog import read_credits
from sfumato.storage.paint_model import read_default_sampling
from sfumato.storage.style_file import Style

RESULT_COUNT = 4
DEFAULT_CHOICE, SELECTED_STYLE = "Default", "Last style of the Stylize tab"
ASPECTS = [DEFAULT_CHOICE, "1:1", "4:3", "3:4", "3:2", "2:3", "16:9", "9:16"]


class PaintTab:
    def __init__(self, store: SessionStore, stylize_tab: StylizeTab, tabs: Any) -> None:
        self.store, self.stylize_tab, self.tabs = store, stylize_tab, tabs
        create_dropdown = functools.partial(gr.Dropdown, value=DEFAULT_CHOICE, filterable=False, min_width=130)
        with gr.Row():
            with gr.Column(scale=2, min_width=300):
                with gr.Group():
                    placeholder = "poplars by a river, in the manner of Monet"
                    self.prompt = gr.Textbox(label="What to paint", placeholder=placeholder, max_length=2000)
                    self.negative_prompt = gr.Textbox(label="What to avoid", max_length=2000)
                    with gr.Row():
                        self.aspect = create_dropdown(ASPECTS, label="Aspect ratio")
                        self.size = gr.Textbox(label="Size", placeholder="768x512", max_lines=1, min_width=130)
                        self.seed = create_seed_field(label="First seed")
                        guidance = read_default_sampling("paint").guidance
                        self.guidance = create_slider(1, 8, guidance, step=0.1, label="Guidance")
                        self.style = create_dropdown([DEFAULT_CHOICE, SELECTED_STYLE, *read_credits()], label="Manner")
                with gr.Row():
                    paint = gr.Button("Paint", variant="primary", min_width=130)
                    next_seeds = gr.Button("Next seeds", min_width=130)
            with gr.Column(scale=1, min_width=300, elem_classes="viewer-column", elem_id="initial-image"):
                self.viewer = build_viewer("paint-viewer", "Optional: drop a sketch or a photo to start from.")
                with gr.Row():
                    self.upload = gr.UploadButton("Open image", size="md", min_width=130)
                    self.mask, self.remove = (gr.Button(text, size="md", min_width=70) for text in ("Mask", "Remove"))
                self.strength = create_slider(0, 1, DEFAULT_STRENGTH, label="Repaint strength")
        self.results = []
        with gr.Row(elem_id="results"):
            for _ in range(RESULT_COUNT):
                with gr.Column(min_width=140):
                    image = gr.Image(show_label=False, interactive=False, buttons=["download"])
                    self.results.append((image, *(gr.Button(size="sm", visible=False) for _ in range(2))))

        self.register_change(self.upload.upload, self._open_image, [self.upload])
        self.register_change(self.remove.click, self._remove_image)
        self.register_change(self.mask.click, self._toggle_editor)
        self.register_change(self.viewer.edit, self._apply_edit, trigger_mode="multiple")
        # Painting follows an event of the ordered queue, so that it includes the last stroke of a mask.
        submissions = [
            self.register_change(gr.on, lambda event: {}, triggers=[paint.click, self.prompt.submit]),
            self.register_change(next_seeds.click, self._advance_seed),
        ]
        for index, (_, use, vary) in enumerate(self.results):
            stylize_tab.register_change(use.click, functools.partial(self._use_as_style, index), outputs=[tabs])
            submissions.append(self.register_change(vary.click, functools.partial(self._start_variations, index)))
        inputs = [self.prompt, self.negative_prompt, self.aspect, self.size, self.guidance, self.style, self.strength]
        for submission in submissions:
            self.register_change(
                submission.then,
                self._paint,
                inputs,
                trigger_mode="always_last",
                show_progress_on=self.results[0][0],
                **SLOW_QUEUE,
            )

    def register_change(self, listener: Any, handler: Handler, inputs: Any = (), **options: Any) -> Any:
        """Register a handler, after which the initial image and the results of the session are shown."""

        def apply_change(event: Event) -> Updates:
            return handler(event) | self._get_view_updates(event.session.paint)

        outputs = [self.viewer, self.mask, self.remove, self.strength, self.seed]
        outputs += [component for result in self.results for component in result]
        return register_handler(self.store, listener, apply_change, [self.seed, *inputs], outputs, **options)

    def _get_view_updates(self, state: PaintState) -> Updates:
        editor = describe_mask_editor(["mask"], state.mask, "Brush what to repaint.") if state.is_editing else None
        visibility = {"visible": bool(state.image)}
        updates = {
            self.viewer: get_viewer_state(state.image, editor),
            self.mask: get_toggle_update("Edit mask" if state.mask else "Mask", state.is_editing) | visibility,
            self.remove: gr.update(**visibility),
            self.strength: gr.update(**visibility),
        }
        for (seed, path), (image, use, vary) in zip(state.results, self.results, strict=False):
            updates[image] = str(path)
            updates[use] = gr.update(value=f"Use seed {seed} as style", visible=True)
            updates[vary] = gr.update(value=f"Variations of seed {seed}", visible=True)
        return updates

    def _read_options(self, event: Event) -> Options:
        values, state = event.values, event.session.paint
        options = Options(guidance=event.read_value(self.guidance), negative_prompt=values[self.negative_prompt])
        options["size"] = (values[self.size] or "").strip() or None
        options["aspect"] = None if values[self.aspect] == DEFAULT_CHOICE else values[self.aspect]
        if state.image:
            options |= Options(image=state.image.path, strength=event.read_value(self.strength))
            options["mask"] = state.mask and read_image(state.mask).resize(state.image.image.size)
        if values[self.style] == SELECTED_STYLE:
            if not event.session.styles:
                raise SfumatoError("select a style in the Stylize tab first")
            options["style"] = Layer(event.session.styles[-1].style, crop=event.session.styles[-1].crop)
        elif values[self.style] in read_credits():
            options["style"] = Style.built_in(values[self.style])
        return options

    def _paint(self, event: Event) -> Updates:
        prompt, first_seed, results = event.values[self.prompt], event.read_value(self.seed), []
        options = self._read_options(event)
        with self.store.acquire_stylizer() as stylizer:
            images = stylizer.painter.batch(
                [prompt] * RESULT_COUNT, callback=event.progress, **options | Options(seed=first_seed)
            )
        for seed, image in enumerate(images, first_seed):
            write_image(image, path := event.session.create_path(f"{slugify(prompt)}-{seed}.png"))
            results.append((seed, path))
        event.session.paint.results = results
        return {}

    def _advance_seed(self, event: Event) -> Updates:
        return {self.seed: event.read_value(self.seed) + RESULT_COUNT}

    def _start_variations(self, index: int, event: Event) -> Updates:
        state = event.session.paint
        state.set_image(event.session.load_image(state.get_result_path(index)))
        return {self.seed: state.results[-1][0] + 1}

    def _use_as_style(self, index: int, event: Event) -> Updates:
        updates = self.stylize_tab.select_files(event, [event.session.paint.get_result_path(index)])
        return updates | {self.tabs: gr.update(selected="stylize")}

    def _open_image(self, event: Event) -> Updates:
        event.session.paint.set_image(event.session.load_image(event.session.take_upload(event.values[self.upload])))
        return {}

    def _remove_image(self, event: Event) -> Updates:
        event.session.paint.set_image(None)
        return {}

    def _toggle_editor(self, event: Event) -> Updates:
        state = event.session.paint
        state.is_editing = bool(state.image) and not state.is_editing
        return {}

    def _apply_edit(self, event: Event) -> Updates:
        if event.session.paint.is_editing:
            event.session.paint.mask = event.session.save_mask(decode_mask(event.data["mask"]))
        return {}
