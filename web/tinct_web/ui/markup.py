"""A job as HTML. Everything that a user wrote passes through `escape`."""

from datetime import timedelta
from html import escape
from urllib.parse import quote

from tinct_core.jobs import SubmittedRun
from tinct_core.runs import Artifact
from tinct_core.views import JobView
from tinct_web.api.shared import PREFIX

PREVIEWS_SHOWN = 48
VERIFIED = "<p>✓ Verified: the file predicts what the trained weights do.</p>"


def error(text: str) -> str:
    return f'<p class="tinct-error" role="alert">{escape(text)}</p>'


def status(job: JobView) -> str:
    facts = ["waiting for a worker" if job.status == "queued" else job.stage, f"step {job.step} of {job.steps}"]
    if job.seconds_left is not None:
        facts.append(f"{timedelta(seconds=round(job.seconds_left))} left")
    return (
        f'<div class="tinct-status"><h3>{escape(job.name)}: {job.status}</h3>'
        f'<progress value="{job.step}" max="{job.steps}"></progress>'
        f"<p>{escape(', '.join(filter(None, facts)).capitalize())}</p>{error(job.error) if job.error else ''}</div>"
    )


def downloads(run: SubmittedRun, job: JobView) -> str:
    files = run.artifacts(("output",))
    if not files:
        return ""
    links = [
        _link(_url(run, file), file.path.removeprefix("output/"), file.size)
        for file in files
        if file.path.count("/") == 1
    ]
    if len(links) < len(files):
        links.append(_link(f"{PREFIX}/jobs/{run.id}/output.zip", f"{job.name}.zip", sum(file.size for file in files)))
    verdict = VERIFIED if job.verified else error("Not verified.")
    return f"<h4>Download</h4>{verdict}<ul>{''.join(reversed(links))}</ul>"


def exports(files: list[Artifact], run: SubmittedRun) -> str:
    links = [_link(_url(run, file), file.path.removeprefix("exports/"), file.size) for file in reversed(files)]
    return f"{VERIFIED}<ul>{''.join(links)}</ul>"


def previews(run: SubmittedRun) -> str:
    figures = [
        f'<figure><a href="{_url(run, file)}" target="_blank"><img src="{_url(run, file)}" alt="Preview"></a>'
        f"<figcaption>Step {int(file.path.split('-')[1])}</figcaption></figure>"
        for file in run.artifacts(("samples",))[-PREVIEWS_SHOWN:]
    ]
    return f'<h4>Previews</h4><div class="tinct-previews">{"".join(figures)}</div>' if figures else ""


def _url(run: SubmittedRun, file: Artifact) -> str:
    return f"{PREFIX}/jobs/{run.id}/artifacts/{quote(file.path)}"


def _link(url: str, name: str, size: int) -> str:
    shown = f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"
    return f'<li><a href="{url}" download>{escape(name)}</a> ({shown})</li>'
