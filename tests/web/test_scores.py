"""Tests that the job's page, Compare, REST and `tinct scores` show the same scores."""

import html
import json
import re
import shutil

import pytest

from tests.support import small_job
from tests.web.test_comparison import compared, page_text
from tinct_cli.scores import scores
from tinct_core.config.job_file import parse_job
from tinct_core.runs.likeness import Likeness
from tinct_core.runs.previews import sheet_file
from tinct_core.runs.run import EarlyStop, Report
from tinct_core.uploads.datasets.store import Datasets
from tinct_web.ui.page import Query
from tinct_web.ui.pages.job import JobPage
from tinct_web.ui.templating import TEMPLATES


@pytest.fixture
def scored(queue, bases, photos):
    def scored(likeness=0.6, bleed=0.1, **report):
        samples = {"prompts": ["sks toy on a beach"], "class_prompts": ["a toy"]}
        run = queue.submit(parse_job(small_job(bases("sd15"), photos, samples=samples)))
        steps = [
            Likeness(step=step, score=score, copying=0.9, copies=0, following=following, bleed=bleed)
            for step, score, following, bleed in ((0, 0.2, 0.9, 0), (1, likeness, 0.9, bleed), (2, 0.7, 0.1, 0.4))
        ]
        run.write(Report(**{"likeness": steps, "goal": "subject", "recommended": 1} | report))
        run.samples.mkdir()
        previews = [run.samples / f"step-{step:06d}-{index:02d}.png" for step in range(3) for index in range(2)]
        for file in (*previews, sheet_file(run, 1, 0.5, 0)):
            shutil.copy(photos / "0.png", file)
        return run

    return scored


def job_text(queue, run):
    query = Query(json.dumps({"query": f"id={run.id}"}))
    values = JobPage(queue, Datasets(queue.settings)).template_values(query)
    markup = TEMPLATES.get_template("job.html").render(values | {"query": query})
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def test_each_steps_seeds_are_shown_if_any_has_several(queue, scored, capsys):
    run = scored()
    assert "Seeds" not in job_text(queue, run)
    report = run.read(Report)
    for at, seeds in zip(report.likeness, (8, 8, 2), strict=True):
        at.seeds = seeds
    run.write(report)
    scores(str(run.path))
    printed, text = " ".join(capsys.readouterr().out.split()), job_text(queue, run)
    assert ("OVERALL SEEDS" in printed, "gets no more 8 8 2" in text) == (True, True)
    assert all("drawn on 8 seeds; a step that falls clearly behind gets fewer." in each for each in (printed, text))


def test_the_page_rest_and_the_command_agree(api, queue, scored, capsys):
    run = scored(early_stop=EarlyStop(step=2, steps=3))
    card, text = api.get(f"/api/v1/jobs/{run.id}/scores").json(), job_text(queue, run)
    assert [at["overall"] for at in card["steps"]] == [0.2, 0.55, 0.1]
    assert (card["recommended"], card["stopped_at"], list(card["sheet"])) == (1, 2, ["0", "0.5", "1"])
    assert api.get(f"/api/v1/jobs/{run.id}/thumbnails/{card['sheet']['0.5']['0']}").status_code == 200
    for expected in (
        card["reason"],
        "0.90 0.90 0.10",
        "Base Strength 0.5 Strength 1",
        "ended at step 2 of 3",
        "a toy ·",
    ):
        assert expected in text

    capsys.readouterr()  # The server's log.
    scores(str(run.path), as_json=True)
    assert json.loads(capsys.readouterr().out) == card
    scores(str(run.path))
    printed = " ".join(capsys.readouterr().out.split())
    assert "1 * 0.60 0% 0.90 0.10 0.55" in printed
    assert card["reason"] in printed


def test_the_page_shows_what_was_scored_without_a_scorer(queue, scored):
    run = scored(likeness_error="no network", recommended=None)
    run.write(run.read(Report).model_copy(update={"likeness": [Likeness(step=1, copies=0.5)]}))
    text = job_text(queue, run)
    assert ("not scored for likeness" in text, "50%" in text) == (True, True)


def test_compare_goes_by_all_scores_and_not_by_likeness_for_a_style(api, queue, scored):
    bleeding, clean = scored(likeness=0.65, bleed=0.3), scored()
    assert compared(api, bleeding, clean)["is_best"] == [False, True]
    text = page_text(queue, bleeding.id, clean.id)
    assert "★ best likeness 0.60, copies 0%, prompt following 0.90, bleed 0.10, overall 0.55" in text
    assert "Bleed A · model 0.30 at step 1" in text
    assert "style" in compared(api, clean, scored(goal="style"))["no_best"]
