"""The form that starts a job."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from tinct_core.catalog import FAMILIES
from tinct_core.datasets import Datasets
from tinct_core.errors import Refusal
from tinct_core.job import DATASET_PREFIX, Data, Job, Method, Model, Train
from tinct_core.jobfile import parse_job
from tinct_core.options import Section
from tinct_core.queue import JobQueue
from tinct_web.ui.markup import error


def _help(section: type[Section], key: str) -> str | None:
    return section.model_fields[key].description


class NewJobForm:
    def __init__(self, queue: JobQueue, datasets: Datasets) -> None:
        self._queue, self._datasets = queue, datasets
        self.started = gr.State()
        """The id of the job that was started last."""

        bases = [(entry.title, entry.example_base) for entry in FAMILIES.values()]
        kinds = get_args(Method.model_fields["kind"].annotation)
        inputs: list[gr.components.Component] = [
            gr.File(label="Photos, with any .txt captions, or one zip", file_count="multiple", height=200),
            gr.Textbox(label="Prompt", placeholder="a photo of sks dog", info=_help(Data, "prompt")),
            gr.Dropdown(bases, label="Base", allow_custom_value=True, info=_help(Model, "base")),
            gr.Textbox(label="Name", placeholder=Job.model_fields["name"].default, info=_help(Job, "name")),
        ]
        with gr.Accordion("More settings", open=False):
            inputs += [
                gr.Radio(kinds, value=Method().kind, label="Method", info=_help(Method, "kind")),
                gr.Textbox(label="Steps", info=_help(Train, "steps")),
                gr.Textbox(label="Resolution", info=_help(Train, "resolution")),
                gr.Textbox(label="Learning rate", info=_help(Train, "learning_rate")),
            ]
        start = gr.Button("Start training", variant="primary")
        problems = gr.HTML(elem_id="problems")
        start.click(self._start, inputs, [problems, self.started], api_visibility="private")

    def _start(
        self, files: list[str] | None, prompt: str, base: str, name: str, kind: str, *numbers: str
    ) -> tuple[str, Any]:
        try:
            if not files:
                raise Refusal.of("Photos", "add at least one picture")
            train = dict(zip(("steps", "resolution", "learning_rate"), numbers, strict=True))
            fields = {
                **_given(name=name),
                "model": _given(base=base),
                "data": [_given(path=DATASET_PREFIX, prompt=prompt)],
                "method": {"kind": kind},
                "train": _given(**train),
            }
            return "", self._submit(parse_job(fields, typed_by_hand=True), [Path(file) for file in files])
        except Refusal as refusal:
            return error(str(refusal)), gr.skip()

    def _submit(self, job: Job, files: list[Path]) -> str:
        with ExitStack() as stack:
            try:
                uploads = [(file.name, stack.enter_context(file.open("rb"))) for file in files]
            except FileNotFoundError:
                raise Refusal.of("Photos", "the upload has expired; add them again") from None
            dataset = self._datasets.create(uploads, job.name)
        job.data[0].path = DATASET_PREFIX + dataset.id
        try:
            return self._queue.submit(job).id
        except Refusal:
            self._datasets.delete(dataset.id)
            raise


def _given(**fields: str | None) -> dict[str, str]:
    """A field left empty takes its default."""
    return {key: text.strip() for key, text in fields.items() if text and text.strip()}
