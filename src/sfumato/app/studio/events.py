"""Registration of event handlers with Gradio, and validation of the values that they receive."""

import html
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr

from sfumato.app.studio.session import SessionState, SessionStore, SupersededError
from sfumato.errors import SfumatoError
from sfumato.progress import ProgressCallback

Updates = dict[Any, Any]  # new values or `gr.update` results, by component

# Handlers run one at a time and in order of arrival, except those registered with these options.
SLOW_QUEUE: dict[str, Any] = {"show_progress": "full", "concurrency_id": "slow"}
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Event:
    session: SessionState
    values: dict[Any, Any]  # by input component, not preprocessed
    data: Any  # the payload of the browser event
    progress: ProgressCallback

    def read_value(self, component: Any) -> Any:
        """Return the value of `component`. Raise SfumatoError if a number is missing or out of range."""
        value = self.values[component]
        if isinstance(component, gr.Slider | gr.Number):
            is_integer = component.precision == 0
            if not isinstance(value, int if is_integer else int | float) or not (
                component.minimum <= value <= component.maximum
            ):
                raise SfumatoError(
                    f"{component.label} must be {'an integer' if is_integer else 'a number'} from {component.minimum}"
                    f" to {component.maximum}, got {'an empty field' if value is None else value}"
                )
        return value


Handler = Callable[[Event], Updates]


def format_error(store: SessionStore, error: Exception) -> str:
    """Return the message of `error` without the server's temporary directories."""
    separator = re.escape(os.sep)
    return re.sub(rf"{re.escape(str(store.root))}(?:{separator}\w+)*{separator}", "", str(error))


def register_handler(
    store: SessionStore,
    listener: Callable[..., Any],
    handler: Handler,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    **options: Any,
) -> Any:
    """Call `handler` on each event of `listener`, and return Gradio's dependency.

    `inputs` must not be empty. A SfumatoError becomes a notification and leaves the page unchanged.
    """

    def handle_event(
        values: dict[Any, Any],
        request: gr.Request,
        data: gr.EventData,
        progress_bar: gr.Progress = gr.Progress(),  # noqa: B008
    ) -> Any:
        completed = 0.0

        def report_progress(fraction: float) -> None:
            nonlocal completed
            progress_bar(min(1.0, completed := completed + fraction), "Painting")

        try:
            session = store.get_session(request.session_hash or "")
            return handler(Event(session, values, data._data, report_progress)) or gr.skip()
        except SupersededError:
            return gr.skip()
        except SfumatoError as error:
            gr.Warning(html.escape(format_error(store, error)), title="Error")
            return gr.skip()

    defaults = {"show_progress": "hidden", "concurrency_id": "state", "api_visibility": "private", "preprocess": False}
    return listener(fn=handle_event, inputs=set(inputs), outputs=list(outputs), **(defaults | options))
