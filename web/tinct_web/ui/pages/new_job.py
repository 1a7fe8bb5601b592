"""From three decisions to a queued job, with every option at hand."""

import base64
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gradio as gr
from starlette.datastructures import QueryParams

from tinct_core.errors import Conflict, NotFound, Problem, Refusal
from tinct_core.files import as_text
from tinct_core.flat import OPTIONS, flattened
from tinct_core.importers.convert import job_from_texts, job_from_toml
from tinct_core.job import DATASET_PREFIX, Job
from tinct_core.jobfile import job_fields, job_toml
from tinct_core.plan import Plan
from tinct_core.presets import PRESETS, offered_bases
from tinct_core.views import job_views
from tinct_core.wording import counted
from tinct_web.ui import fields
from tinct_web.ui.draft import BASE, BLANK, DATA, FURTHER_DATA, NO_PRESET, Draft
from tinct_web.ui.markup import TEMPLATES, macro
from tinct_web.ui.page import DIRECT, WITH_CONTEXT, Notice, Page, Updates

PICTURES_SHOWN = 8
HELP = {
    DATA: "An upload, a folder that the server may read, or a data set on the Hub.",
    BASE: "Pick one, or type a Hub id, or the path of a folder or a .safetensors file on the server.",
    "subject": "A rare word, then what it is. You will use this name in your prompts.",
    "setting": "The option to vary.",
    "values": "One on each line. Each gets a job of its own.",
}
ADVANCED = [name for name in OPTIONS if name not in HELP]
TOML, WRITTEN, PASTED = "toml", "toml as written", "pasted"
"""The job file's box, what the form last put into it, and the box for another trainer's settings."""


class NewJobPage(Page):
    name = "new_job"

    def facts(self, query: QueryParams) -> dict[str, Any]:
        line = self.queue.line()
        running = [id for id, state in line.states.items() if state.status == "running"]
        return {"running": job_views(self.queue.jobs, line, running[:3]), "waiting": len(line.positions)}

    def lay_out(self) -> None:
        self.inputs: dict[str, Any] = {name: gr.Textbox("", visible=False) for name in (FURTHER_DATA, WRITTEN)}
        self.region("heading")
        with gr.Row(elem_classes="halves"):
            with gr.Column(scale=3, min_width=320):
                self._lay_out_decisions()
            with gr.Column(scale=2, min_width=300, elem_classes="aside"):
                self.plan = self.markup(elem_id="plan")
                self.start = gr.Button("Start training", variant="primary", size="lg")
        with gr.Accordion("Advanced settings", open=False) as self.advanced, gr.Tabs() as self.groups:
            for title in fields.GROUPS:
                with gr.Tab(title, id=title), gr.Row(elem_classes="options"):
                    names = (name for name in ADVANCED if fields.group_of(name) == title)
                    self.inputs |= {name: fields.option_input(OPTIONS[name]) for name in names}
        self._lay_out_texts()
        self.reset = gr.Button("Clear the form", size="sm", elem_classes="modest")

    def _lay_out_decisions(self) -> None:
        def dropdown(name: str, label: str) -> None:
            marks = fields.marked(HELP[name], None)
            self.inputs[name] = gr.Dropdown(value=None, label=label, allow_custom_value=True, **marks)

        self.markup("<h2><b>1</b> Pictures</h2>")
        self.dropped = self.markup(macro("dropzone", "datasets"))
        dropdown(DATA, "Data set")
        self.markup("<h2><b>2</b> The model to start from</h2>")
        dropdown(BASE, "Base")
        self.markup("<h2><b>3</b> What it should learn</h2>")
        presets = [*((preset.title, name) for name, preset in PRESETS.items()), ("No preset", NO_PRESET)]
        help = "It sets the length, the captions and the previews. Advanced settings outrank it."
        self.inputs["preset"] = gr.Radio(presets, value=BLANK["preset"], label="Preset", info=help)
        marks = fields.marked(HELP["subject"], None)
        self.inputs["subject"] = gr.Textbox("", label="What to call it", max_lines=1, **marks)

    def _lay_out_texts(self) -> None:
        with gr.Accordion("Try several values of one setting", open=False) as self.sweep, gr.Row():
            choices, marks = [("None", ""), *zip(OPTIONS, OPTIONS, strict=True)], fields.marked(HELP["setting"], None)
            self.inputs["setting"] = gr.Dropdown(choices, value="", label="Setting", **marks)
            self.inputs["values"] = gr.Textbox("", label="Values", lines=3, **fields.marked(HELP["values"], None))
        with gr.Accordion("The job as a file", open=False):
            help = "The form keeps this up to date until you edit it. Further [[data]] tables are edited here."
            self.inputs[TOML] = gr.Textbox("", label="job.toml", info=help, lines=12, max_lines=40, elem_classes="code")
            self.apply = gr.Button("Put my edits into the form")
        with gr.Accordion("Import from kohya_ss or diffusers", open=False):
            self.inputs[PASTED] = gr.Textbox("", label="A config or a command line", lines=5, elem_classes="code")
            with gr.Row(equal_height=True):
                self.paste = gr.Button("Import this text")
                self.chosen = self.markup(macro("settings_picker"))
            self.imported = self.markup(elem_id="imported")

    def connect(self, site: gr.Blocks) -> None:
        inputs = list(self.inputs.values())
        parts = [self.notice, self.plan, self.start, self.advanced, self.groups, self.sweep, self.imported]

        def listen(triggers: Sequence[Any], handler: Callable[..., Updates], **options: Any) -> None:
            def respond(event: gr.EventData, context: str, *values: str | None) -> Updates:
                texts = {name: (value or "").strip() for name, value in zip(self.inputs, values, strict=True)}
                return handler(texts, json.loads(context), event._data)

            gr.on(triggers, respond, [self.context, *inputs], [*parts, *inputs], js=WITH_CONTEXT, **DIRECT, **options)

        listen([self.plan.submit], self._edited, trigger_mode="multiple")
        listen([site.load], self._opened)
        listen([self.dropped.upload], self._uploaded)
        listen([self.apply.click], self._applied)
        listen([self.paste.click, self.chosen.upload], self._imported)
        listen([self.reset.click], lambda *_: self._filled(dict.fromkeys(self.inputs, "") | BLANK))
        listen([self.start.click], self._started)
        keep = f"(...values) => tinct.keepDraft({json.dumps(list(self.inputs))}, values, {json.dumps(list(BLANK))})"
        gr.on([each.change for each in inputs], None, inputs, js=keep, trigger_mode="multiple")

    def _edited(self, texts: dict[str, str], *_: Any) -> Updates:
        return self._checked(texts)

    def _opened(self, texts: dict[str, str], browser: dict[str, Any], _: Any) -> Updates:
        texts |= {name: text for name, text in browser["draft"].items() if name in texts and isinstance(text, str)}
        query = QueryParams(browser["query"])
        if id := query.get("dataset"):
            texts[DATA] = DATASET_PREFIX + id
        if id := query.get("clone"):
            try:
                texts |= {**Draft.of(self.queue.jobs.training(id).request()).texts, TOML: "", WRITTEN: ""}
            except (NotFound, Conflict) as error:
                return self._filled(texts) | {self.notice: self.shown(Notice(str(error), is_error=True))}
        return self._filled(texts) | {self.notice: macro("forget_query")}

    def _uploaded(self, texts: dict[str, str], _: Any, upload: dict[str, str]) -> Updates:
        return self._filled(texts | {DATA: DATASET_PREFIX + upload["id"]}, only=[DATA])

    def _applied(self, texts: dict[str, str], *_: Any) -> Updates:
        try:
            draft = Draft.of(job_from_toml("job.toml", texts[TOML]))
        except Refusal as refusal:
            return {self.inputs[TOML]: gr.update(**fields.marked("", str(refusal)))}
        sweep = {name: texts[name] for name in ("setting", "values")}
        updates = self._filled({**texts, **draft.texts, **sweep, WRITTEN: texts[TOML]})
        updates[self.inputs[TOML]] |= {"info": "Applied.", "elem_classes": ["code"]}
        return updates

    def _imported(self, texts: dict[str, str], _: Any, upload: dict[str, Any] | None) -> Updates:
        try:
            files = {
                name: as_text(name, base64.b64decode(content)) for name, content in (upload or {}).get("files", ())
            }
            job, warnings = job_from_texts(files or {"the text": texts[PASTED]})
        except Refusal as refusal:
            return {self.imported: macro("imported", str(refusal).splitlines(), True)}
        # The paths in it are of another machine, so pictures that were uploaded here stay.
        pictures = {DATA: texts[DATA]} if texts[DATA] and len(job.data) == 1 else {}
        updates = self._filled({**texts, **Draft.of(job).texts, **pictures, TOML: "", WRITTEN: ""})
        return updates | {self.imported: macro("imported", warnings, False)}

    def _started(self, texts: dict[str, str], *_: Any) -> Updates:
        draft = Draft(texts)
        try:
            if texts[TOML] != texts[WRITTEN] and texts[TOML]:
                raise Refusal.of("job.toml", "has edits that are not in the form; put them in, or empty its box")
            runs = self.queue.submit_all(draft.jobs(draft.job(self.queue.access)))
        except Refusal as refusal:
            return self._checked(texts, refusal.problems)
        page = f"/job?id={runs[0].id}" if len(runs) == 1 else "/compare?" + "&".join(f"id={run.id}" for run in runs)
        return {self.notice: macro("forget_draft", page)}

    def _filled(self, texts: dict[str, str], only: Sequence[str] = ()) -> Updates:
        updates = self._checked(texts)
        for name in only or texts:
            updates[self.inputs[name]] = gr.update(value=texts[name]) | updates.get(self.inputs[name], {})
        updates[self.inputs[DATA]]["choices"] = [
            (f"{each.name} · {counted(each.pictures, 'picture')} · {each.id[:4]}", DATASET_PREFIX + each.id)
            for each in self.datasets.all()
        ]
        updates[self.inputs[BASE]]["choices"] = [
            (each.title, each.location) for each in offered_bases(self.queue.settings)
        ]
        return updates

    def _checked(self, texts: dict[str, str], refused: Sequence[Problem] = ()) -> Updates:
        """`refused` is what Start has met with. Until then, a decision that is still open is no error."""
        draft, job, plan, problems = Draft(texts), None, None, list(refused)
        jobs: list[Job] = []
        try:
            job = draft.job(self.queue.access)
            plan, jobs = self.queue.plan(job), draft.jobs(job)
        except Refusal as refusal:
            problems = problems or [each for each in refusal.problems if each not in draft.missing]

        updates = self._marked(draft, plan, problems, reveal=bool(refused))
        if job and texts[TOML] in ("", texts[WRITTEN]):
            updates |= {self.inputs[name]: gr.update(value=job_toml(job)) for name in (TOML, WRITTEN)}
        updates[self.plan] = self._plan(draft, plan, problems, jobs)
        updates[self.start] = gr.update(value=f"Start {len(jobs)} jobs" if len(jobs) > 1 else "Start training")
        return updates

    def _marked(self, draft: Draft, plan: Plan | None, problems: Sequence[Problem], *, reveal: bool) -> Updates:
        """Shows the options that apply, or that hold something, with their defaults and their problems."""
        at: dict[str, list[str]] = defaultdict(list)
        for field, cause in problems:
            at[re.sub(r"\[\d+\]$", "", field)].append(cause)
        facts, settled = (
            draft.facts(plan.manifest.base.entry if plan else draft.family(self.queue.access)),
            flattened(job_fields(plan.job) if plan else {}),
        )
        updates = {
            self.inputs[name]: gr.update(**fields.marked(help, "; ".join(at[name]))) for name, help in HELP.items()
        }
        preset = PRESETS.get(draft.texts["preset"])
        updates[self.inputs["subject"]] |= {"visible": bool(preset), "placeholder": preset.example if preset else ""}
        for name in ADVANCED:
            option, text = OPTIONS[name], draft.texts[name]
            marks = fields.described(option, None if text else settled.get(name), "; ".join(at[name]))
            updates[self.inputs[name]] = gr.update(visible=bool(text) or fields.applies(option, facts), **marks)

        changed = sum(bool(draft.texts[name]) for name in ADVANCED)
        updates[self.advanced] = gr.update(label="Advanced settings" + f" ({changed} set)" * bool(changed))
        if reveal and (wrong := next((name for name in ADVANCED if at[name]), None)):
            updates[self.advanced]["open"] = True
            updates[self.groups] = gr.update(selected=fields.group_of(wrong))
        if reveal and (at["setting"] or at["values"]):
            updates[self.sweep] = gr.update(open=True)
        return updates

    def _plan(self, draft: Draft, plan: Plan | None, problems: Sequence[Problem], jobs: Sequence[Job]) -> str:
        dataset, files = None, []
        if draft.texts[DATA].startswith(DATASET_PREFIX):
            with suppress(NotFound):
                dataset = self.datasets.summary(draft.texts[DATA].removeprefix(DATASET_PREFIX))
                files = [entry.file for entry in self.datasets.entries(dataset.id)[:PICTURES_SHOWN]]
        return TEMPLATES.get_template("plan.html").render(
            nonce=secrets.token_hex(4),
            check=plan.check() if plan else None,
            cautions=plan.cautions if plan else [],
            missing=[each for each in draft.missing if each not in problems],
            problems=problems,
            jobs=jobs,
            dataset=dataset,
            files=files,
            has_worker=bool(self.queue.line().machines),
        )
