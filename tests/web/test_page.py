"""The page, in Chromium."""

import os
import shutil

import pytest
from diffusers import DiffusionPipeline
from playwright.sync_api import expect, sync_playwright

from tests.service import upload
from tests.support import small_job, write_photos

MINUTES = {"timeout": 120_000}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page(server):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        elsewhere = []
        page.route(
            lambda url: not url.startswith(server.url),
            lambda route: elsewhere.append(route.request.url) or route.abort(),
        )
        page.set_default_timeout(30_000)
        expect.set_options(timeout=30_000)
        yield page
    assert elsewhere == []


def test_dropped_photos_come_back_as_a_lora_that_diffusers_loads(page, server, bases, tmp_path):
    page.goto(server.link)
    photos = write_photos(tmp_path / "mine", captions=False)
    page.locator("input[type=file]").set_input_files(sorted(photos.iterdir()))
    expect(page.get_by_text(".png")).to_have_count(5)
    page.get_by_label("Base").fill(str(bases("sd15")))
    page.get_by_label("Name").fill("<img src=x onerror=alert(1)>")
    page.get_by_text("More settings").click()
    page.get_by_label("Steps").fill("many")
    start = page.get_by_role("button", name="Start training")
    start.click()
    expect(page.locator("#problems")).to_contain_text("train.steps: input should be a valid integer")
    page.get_by_label("Steps").fill("20")
    start.click()
    expect(page.locator("#problems")).to_contain_text("0.png has no caption")
    page.get_by_label("Prompt").fill("a photo of sks toy")
    start.click()

    expect(page.locator("#status h3")).to_have_text("<img src=x onerror=alert(1)>: succeeded", **MINUTES)
    page.reload()
    expect(page.locator("#status")).to_contain_text("Step 20 of 20")
    expect(page.locator("#downloads")).to_contain_text("Verified")
    expect(page.locator("#loss canvas, #loss svg.marks")).to_be_visible()
    assert "Training: 20/20" in page.locator("#log textarea").input_value()
    page.get_by_role("button", name="Make a model file").click()
    expect(page.locator("#exported a").first).to_contain_text("step-000020/", **MINUTES)
    assert server.api.get(page.locator("#exported a").first.get_attribute("href")).status_code == 200
    expect(page.locator("#previews img")).to_have_count(2)
    expect(page.locator("#previews img").last).to_have_js_property("naturalWidth", 64)
    assert page.locator("img[src=x]").count() == 0

    with page.expect_download() as download:
        page.locator("#downloads").get_by_role("link", name=".safetensors").click()
    download.value.save_as(tmp_path / "lora.safetensors")
    pipeline = DiffusionPipeline.from_pretrained(bases("sd15"))
    pipeline.load_lora_weights(tmp_path, weight_name="lora.safetensors")
    assert pipeline.get_list_adapters() == {"unet": ["default_0"]}


def test_signing_in_by_hand_and_cancelling(page, server, bases, photos):
    id = server.submit(small_job(bases("sd15"), upload(server.api, photos), name="long", train={"steps": 10**6}))
    page.goto(server.url)
    page.get_by_label("Token").fill(server.token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("#status")).to_contain_text("left", **MINUTES)
    assert page.url.endswith(f"?job={id}")
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#status h3")).to_have_text("long: cancelled")
