"""Tests the pages in Chromium, against a real `tinct up`."""

import json
import re
import signal
import tomllib

import pytest
from diffusers import DiffusionPipeline
from playwright.sync_api import expect

from tests.service import send, upload
from tests.support import wait_for, write_photos
from tests.web.support import box, drop, press, set_option, wait_until_kept

MARKUP = "<img src=x onerror=alert(1)> ${1+1} {{x}} *a*"
TRAINING = {"timeout": 120_000}


def visit(page, server, path):
    assert page.request.get(server.link, max_redirects=0).status == 303
    page.goto(path)


def submitted(page, server):
    page.wait_for_url("**/job?id=*")
    id = page.url.partition("id=")[2]
    return id, server.api.get(f"/api/v1/jobs/{id}/request").json()["job"]


def test_from_signing_in_to_a_lora_that_diffusers_loads(page, server, bases, tmp_path):
    page.goto("/datasets")
    page.get_by_label("Token").fill(server.token)
    press(page, "Sign in")
    write_photos(tmp_path / "mine" / "2_toy", captions=False)
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a folder")
    chooser.value.set_files(tmp_path / "mine")
    expect(page.locator(".gallery .tile")).to_have_count(5)
    expect(page.locator(".gallery img").first).to_have_js_property("naturalWidth", 64)
    page.get_by_label("Caption of mine/2_toy/0.png").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".notice")).to_have_text("Saved.")

    page.get_by_role("link", name="Train on it").click()
    expect(page.locator("#plan")).to_contain_text("See 5 pictures")
    page.get_by_label("Base", exact=True).fill(str(bases("sd15")))
    page.get_by_label("What to call it").fill("sks toy")
    expect(page.locator("#plan")).to_contain_text(f"caption is “sks toy, {MARKUP}”")
    expect(page.locator("#plan")).to_contain_text("On the CPU it runs in fp32")
    page.get_by_role("button", name="Advanced settings").click()
    set_option(page, "Training", "train.steps", "60")
    page.get_by_label("train.batch_size").fill("1")
    set_option(page, "Previews", "samples.steps", "1")
    page.get_by_label("samples.every").fill("30")
    set_option(page, "Output", "name", MARKUP)
    press(page, "Start training")
    id, job = submitted(page, server)
    assert job["samples"]["prompts"][1] == "a photo of sks toy on a beach"

    status = page.locator("#status")
    server.wait_for_step(id, 1)
    send(engines := server.running("tinct-engine"), signal.SIGSTOP)  # Or it might finish before the press.
    press(page, "Pause")
    wait_for(lambda: server.job(id)["stage"] == "pausing")
    send(engines, signal.SIGCONT)
    expect(status.locator("h1")).to_have_text(f"{MARKUP} paused")
    page.reload()
    expect(status).to_contain_text(f"Step {server.job(id)['step']} of 60")
    press(page, "Resume")
    expect(status.locator(".badge")).to_have_text("succeeded", **TRAINING)
    expect(page.locator("#previews img")).to_have_count(9)
    expect(page.locator("#likeness")).to_contain_text("Previews are not scored")
    expect(page.locator("#curves figcaption > b")).to_contain_text(["Loss", "Learning rate", "second", "memory"])
    expect(page.locator("#log")).to_contain_text("Resuming after step")
    expect(page.locator("#usage")).to_contain_text("load_lora_weights")
    final = page.locator(".checkpoint", has_text="the last")
    expect(final).to_contain_text("✓ Verified")
    with page.expect_download() as download:
        final.get_by_role("link", name=".safetensors").click()
    download.value.save_as(tmp_path / "lora.safetensors")
    pipeline = DiffusionPipeline.from_pretrained(bases("sd15"))
    pipeline.load_lora_weights(tmp_path, weight_name="lora.safetensors")
    assert pipeline.get_list_adapters() == {"unet": ["default_0"]}
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_role("link", name="Try it").click()
    expect(page.get_by_label("Prompt")).to_have_value("a photo of sks toy")
    page.get_by_label("Prompt").fill(MARKUP)
    press(page, "Generate")
    expect(page.locator(".trial img")).to_have_count(4, **TRAINING)
    expect(page.locator(".trial h3")).to_have_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0


def test_a_refused_job_keeps_what_was_typed_and_a_failed_one_says_why(page, server, bases, photos):
    visit(page, server, "/")
    press(page, "Start training")
    expect(page.locator(".wrong")).to_contain_text(["Drop your pictures", "Pick the model", "Give it a name"])
    page.locator("#pictures input").set_input_files(photos / "0.txt")
    expect(page.locator("#pictures")).to_contain_text("no pictures were sent")
    drop(page, photos)
    expect(page.locator("#plan")).to_contain_text("See 5 pictures")
    page.get_by_label("Base", exact=True).fill(f"/[a](b){MARKUP}")
    page.get_by_label("What to call it").fill("sks toy")
    expect(page.locator("#plan")).to_contain_text(f"/[a](b){MARKUP} leads outside")
    expect(page.locator(".wrong")).to_contain_text(["<img src=x onerror"])
    assert page.locator(".wrong :is(a, em, img)").count() == 0
    page.get_by_label("Base", exact=True).fill(str(bases("sd15")))
    page.get_by_role("button", name="Advanced settings").click()
    set_option(page, "Previews", "samples.prompts", "[]")
    set_option(page, "Training", "train.steps", "many")
    page.get_by_label("train.learning_rate").fill("1e-12")
    expect(page.locator(".wrong")).to_contain_text(["Must be a whole number"])
    expect(page.get_by_label("train.shift")).to_be_hidden()  # It is for flow families.

    wait_until_kept(page, "1e-12")
    page.reload()
    expect(page.locator("#plan")).to_contain_text("train.steps: must be a whole number")
    press(page, "Start training")
    expect(box(page, "train.steps")).to_have_value("many")
    box(page, "train.steps").fill("2")
    press(page, "Start training")
    submitted(page, server)
    expect(page.locator("#status .badge")).to_have_text("failed", **TRAINING)
    expect(page.locator("#status .problem")).to_contain_text("failed verification")
    expect(page.locator(".checkpoint").first).to_contain_text("Not verified")


@pytest.mark.exhaustive  # The REST tests cover each of these actions.
def test_a_job_is_imported_edited_as_a_file_swept_reordered_and_deleted(page, server, bases, photos, tmp_path):
    dataset = upload(server.api, photos)
    visit(page, server, f"/?dataset={dataset.removeprefix('dataset:')}")
    expect(page.locator("#plan")).to_contain_text("See 5 pictures")
    page.get_by_text("Import from kohya_ss").click()
    settings = {
        "pretrained_model_name_or_path": str(bases("sd15")),
        "train_data_dir": "D:/img",
        "LoRA_type": "Standard",
    }
    settings |= {"network_dim": 8, "output_name": "swept", "max_resolution": "64,64", "max_train_steps": 7}
    (tmp_path / "kohya.json").write_text(json.dumps(settings), encoding="utf-16")
    page.locator("[data-settings]").set_input_files(tmp_path / "kohya.json")
    expect(page.locator("#plan")).to_contain_text("LoRA of rank 8")

    page.get_by_text("The job as a file").click()
    file = box(page, "job.toml")
    expect(file).to_have_value(re.compile("rank = 8"))
    text = file.input_value()
    assert tomllib.loads(text)["data"][0]["path"] == dataset
    file.fill(re.sub(r"\[hardware\][^\[]*", "", text) + "\n[hardware]\ndevices = 2\n")
    press(page, "Start training")
    expect(page.locator("#plan")).to_contain_text("has edits that are not in the form")
    press(page, "Replace the form with this file")
    expect(page.locator("#plan")).to_contain_text("Needs 2 devices")
    page.get_by_text("Try several values").click()
    page.get_by_label("Setting", exact=True).fill("method.rank")
    page.keyboard.press("Enter")
    page.get_by_label("Values").fill("2\n4")
    page.keyboard.press("Tab")
    press(page, "Start 2 jobs")
    expect(page.locator("tr", has_text="method.rank").locator("td")).to_have_text(["2", "4"])

    page.goto("/jobs")
    rows = page.locator("#queue .job", has_text="swept")
    expect(rows).to_contain_text(["Waits for a worker with 2 devices"] * 2)
    rows.last.get_by_role("checkbox").check()
    rows.last.get_by_label("Move to the front").click()
    expect(rows).to_contain_text(["swept-rank-4", "swept-rank-2"])
    assert [checkbox.is_checked() for checkbox in rows.get_by_role("checkbox").all()] == [True, False]
    for left in (1, 0):
        rows.first.get_by_role("button", name="Cancel").click()
        expect(rows).to_have_count(left)
    page.get_by_label("Search").fill("swept RANK-4")
    expect(page.locator(".job")).to_have_count(1)
    page.confirms_dialogs = False
    press(page, "Delete")
    page.reload()
    expect(page.locator(".job")).to_have_count(1)
    page.confirms_dialogs, clone = True, page.get_by_role("link", name="Clone").get_attribute("href")
    other = page.request.get("/api/v1/jobs?search=swept-rank-2").json()["items"][0]["id"]
    press(page, "Delete")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.goto(clone.replace("/?clone", "/job?id"))
    expect(page.get_by_text("There is no job")).to_be_visible()
    page.goto(f"/?clone={other}")
    expect(page.locator("#plan")).to_contain_text("LoRA of rank 2")
    page.get_by_label("Object or pet").check()
    page.get_by_label("What to call it").fill("zwx teapot")
    expect(page.locator("#plan")).to_contain_text("caption is “zwx teapot, sks toy")
    expect(page.locator("#plan")).to_contain_text("Takes 500 steps")


def test_a_caption_stays_with_its_picture_while_the_gallery_changes(page, server, photos):
    id = upload(server.api, photos).removeprefix("dataset:")

    def captions():
        return {image["file"]: image["caption"] for image in server.api.get(f"/api/v1/datasets/{id}").json()["images"]}

    visit(page, server, f"/dataset?id={id}")
    page.get_by_label("Caption of 2.png").fill("half")
    server.api.post(f"/api/v1/datasets/{id}/pictures/remove", json={"files": ["0.png"]})
    expect(page.locator(".gallery .tile")).to_have_count(4)
    page.keyboard.type(" typed\n")
    expect(page.locator(".notice")).to_have_text("Saved.")
    assert captions()["2.png"] == "half typed"

    page.get_by_label("Caption of 1.png").press_sequentially("x")
    page.keyboard.press("Backspace")
    page.route("**/captions/*", lambda route: route.abort(), times=1)  # As when the server is away for a moment.
    page.get_by_label("Caption of 3.png").fill("typed twice")
    page.keyboard.press("Enter")
    wait_for(lambda: page.wait_for_timeout(100) or captions()["3.png"] == "typed twice")

    page.get_by_role("link", name="Find and replace").click()
    box(page, "Find").fill("typed")
    page.get_by_label("Replace with").fill("done")
    press(page, "Replace in 2 captions")
    expect(page.get_by_label("Caption of 2.png")).to_have_value("half done")
    page.get_by_role("link", name="Add a trigger word").click()
    box(page, "Trigger word").fill("zwx")
    press(page, "Add to 4 captions")
    expect(page.locator(".notice")).to_have_text("Changed 4 captions.")
    page.get_by_label("Remove 4.png").click()
    expect(page.locator(".gallery .tile")).to_have_count(3)
    assert captions() == {"1.png": "zwx, sks toy, view 1", "2.png": "zwx, half done", "3.png": "zwx, done twice"}
    expect(page.get_by_label("Caption of 1.png")).to_have_value("zwx, sks toy, view 1")

    page.get_by_role("link", name="Workers").click()
    expect(page.locator(".device")).to_contain_text("Memory")


def test_the_plan_is_shown_for_another_gpu_and_offers_the_batch_for_all_devices(page, server, bases, photos):
    visit(page, server, f"/?dataset={upload(server.api, photos).removeprefix('dataset:')}")
    plan = page.locator("#plan")
    expect(plan).to_contain_text("See 5 pictures")
    page.get_by_label("Base", exact=True).fill(str(bases("sd15")))
    page.get_by_label("What to call it").fill("sks toy")
    expect(plan).to_contain_text(f"and VAE from {bases('sd15')}.")
    page.get_by_label("Show the plan for a GPU").click()
    page.get_by_role("option", name="RTX 4090 24GB").click()
    expect(plan).to_contain_text("On the RTX 4090 24GB it runs in bf16")
    expect(plan).to_contain_text("The whole job takes")
    page.get_by_role("button", name="Advanced settings").click()
    set_option(page, "Hardware", "hardware.devices", "4")
    press(page, "Use that batch")
    expect(plan).to_contain_text("125 steps of 4 pictures")
