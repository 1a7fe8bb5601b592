"""Tests steering a job on its pages, in a browser and with no worker."""

import re
import shutil

from playwright.sync_api import expect

from tests.web.queued import Stage
from tests.web.support import press, wait_until_kept
from tinct_core.runs.run import Progress, Report


def test_a_job_is_fixed_shortened_tried_ahead_and_offered_what_helps(site, tab, bases, photos):
    stage = Stage(site.app.state.queue, bases("sd15"), photos)
    stage.add_machine(1)
    run = stage.submit(train={"steps": 300, "schedule": "cosine"}, hardware={"devices": 4, "micro_batch": 2})
    status = tab.locator("#status")

    def set_length(steps, button):
        tab.get_by_label("Train for").fill(str(steps))
        press(tab, button)
        expect(tab.locator("#notice")).to_contain_text(re.compile(rf"step {steps:,}(?!,?\d)"))

    tab.goto(f"/job?id={run.id}")
    tab.get_by_text("All settings").click()
    expect(status).to_contain_text("the largest has 1")
    press(tab, "Use 1 device")
    expect(tab.locator("details pre")).to_contain_text("devices = 1")
    expect(tab.locator("details pre")).to_be_visible()

    stage.place()
    stage.finish(run)
    expect(status).to_contain_text("succeeded")
    set_length(400_000, "Extend")
    press(tab, "Take back the extension")
    expect(status).to_contain_text("succeeded")
    expect(tab.get_by_label("Train for")).to_have_value("450")
    tab.get_by_label("Train for").fill("777")
    tab.reload()
    expect(tab.get_by_label("Train for")).to_have_value("777")
    set_length(400_000, "Extend")
    expect(tab.locator("#more")).to_contain_text("cosine schedule follows a new length")
    set_length(400, "Change length")
    stage.place()
    run.write(Report())
    run.write(Progress(stage="training", step=300))

    # The list of checkpoints follows the run, and keeps the choice until that is pruned.
    tab.goto(f"/try?id={run.id}")
    tab.get_by_label("Seed").fill("4711")
    wait_until_kept(tab, "4711")
    tab.reload()
    expect(tab.get_by_label("Seed")).to_have_value("4711")
    chosen = tab.get_by_label("Checkpoint")
    expect(chosen).to_have_value("Step 300")
    stage.save(run, 310)
    chosen.click()
    expect(tab.get_by_role("option", name="Step 310")).to_be_visible()
    chosen.blur()
    expect(chosen).to_have_value("Step 300")
    shutil.rmtree(run.checkpoint_folders()[300])
    expect(chosen).to_have_value("Step 310")
    press(tab, "Generate")
    press(tab, "Go ahead of training")
    expect(tab.locator("#notice")).to_contain_text("It is next")
    assert run.state.is_stopping

    stage.fail(run, "It broke.", "nan")
    tab.goto(f"/job?id={run.id}")
    expect(status.get_by_role("link", name="Clone")).to_have_class(re.compile("primary"))
    expect(status.get_by_role("button", name="Resume")).to_have_count(0)
    with run.changing_state() as state:
        state.error_kind = "gpu_memory"
    tab.locator("#remedies").get_by_role("button", name="Resume there").click()
    expect(status).to_contain_text("queued")
    assert run.written_job().hardware.micro_batch == "auto"
