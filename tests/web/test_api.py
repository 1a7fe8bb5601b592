"""Tests the REST API against a real `tinct up`."""

import io
import json
import shutil
import zipfile

import pytest
from safetensors.numpy import load

from tests.service import alive, upload
from tests.support import small_job, wait_for, write_photos
from tests.web.support import DATASETS, JOBS, problems


def test_photos_in_verified_model_out(server, bases, photos):
    api, dataset = server.api, upload(server.api, photos)
    name = 'my dog\'s; "best" 犬'
    job = small_job(bases("sd15"), dataset, name=name, samples={"prompts": ["sks toy"], "steps": 2})
    assert api.post(f"{JOBS}/check", json=job).json()["images"][0]["caption"] == "sks toy, view 0"
    id = server.submit(job)
    assert api.delete(f"{DATASETS}/{dataset.removeprefix('dataset:')}").status_code == 204

    with api.sse(f"{JOBS}/{id}/events") as stream:
        events = [(event.event, json.loads(event.data)) for event in stream if event.data]
    assert [data["step"] for kind, data in events if kind == "metrics"] == [1, 2, 3]
    assert [data["path"] for kind, data in events if kind == "sample"][-1] == "samples/step-000003-00.png"
    assert events[-1] == ("status", server.job(id))
    assert server.job(id).items() >= {"name": name, "status": "succeeded", "step": 3, "steps": 3, "error": None}.items()
    assert api.get(f"{JOBS}/{id}/logs").text.splitlines() == [data for kind, data in events if kind == "log"]
    assert [row["step"] for row in api.get(f"{JOBS}/{id}/metrics?after=1").json()] == [2, 3]

    sizes = {artifact["path"]: artifact["size"] for artifact in api.get(f"{JOBS}/{id}/artifacts").json()}
    assert {"job.toml", "train.log", "metrics.jsonl", "report.json", "output/README.md"} < set(sizes)
    url = f"{JOBS}/{id}/artifacts/output/{name}.safetensors"
    content = api.get(url).content
    assert len(content) == sizes[f"output/{name}.safetensors"]
    assert all(key.startswith("lora_unet_") for key in load(content))
    part = api.get(url, headers={"Range": "bytes=8-99"})
    assert (part.status_code, part.content) == (206, content[8:100])
    assert (
        zipfile.ZipFile(io.BytesIO(api.get(f"{JOBS}/{id}/output.zip").content)).read(f"{name}/{name}.safetensors")
        == content
    )
    assert api.get(f"{JOBS}/{id}/artifacts/report.json").json()["verified"] is True
    for path in ("state.json", "output/%2e%2e/%2e%2e/%2e%2e/secrets/token", "output", "%2fetc/passwd"):
        assert api.get(f"{JOBS}/{id}/artifacts/{path}").status_code == 404

    assert "the run has [3]" in api.post(f"{JOBS}/{id}/checkpoints/2/export").json()["detail"]
    assert api.post(f"{JOBS}/{id}/cancel").status_code == 409
    assert api.delete(f"{JOBS}/{id}").status_code == 204
    assert api.get(f"{JOBS}/{id}").status_code == api.get(f"{JOBS}/{id}/events").status_code == 404


def test_cancel_stops_a_running_job_and_a_waiting_one_and_a_failure_gives_its_cause(server, bases, photos):
    dataset = upload(server.api, photos)
    running, waiting = (server.submit(small_job(bases("sd15"), dataset, train={"steps": 10**6})) for _ in "12")
    failing = server.submit(small_job(bases("sd15"), dataset, train={"learning_rate": 1e-12}))
    server.wait_for_step(running, 1)
    page = server.api.get(JOBS, params={"limit": 2, "offset": 1}).json()["items"]
    assert [(job["id"], job["status"]) for job in page] == [(waiting, "queued"), (running, "running")]
    assert page[1]["seconds_left"] > 0
    assert server.api.delete(f"{JOBS}/{running}").status_code == 409

    [engine] = server.running("tinct-engine")
    assert server.api.post(f"{JOBS}/{waiting}/cancel").json()["status"] == "cancelled"
    server.api.post(f"{JOBS}/{running}/cancel")
    wait_for(lambda: server.job(running)["status"] == "cancelled", 30)
    assert alive([engine]) == []

    failed = server.wait_until_ended(failing)
    assert (failed["status"], failed["verified"], server.job(waiting)["step"]) == ("failed", False, 0)
    assert "failed verification" in failed["error"]
    assert server.api.get(f"{JOBS}/{failing}/artifacts/output/model.safetensors").status_code == 200


def test_the_same_idempotency_key_gives_the_same_job(server, bases, photos):
    job, headers = small_job(bases("sd15"), upload(server.api, photos)), {"Idempotency-Key": "../a key"}
    first, second = (server.api.post(JOBS, json=job, headers=headers).json()["id"] for _ in "12")
    server.api.post(f"{JOBS}/{first}/cancel")
    assert first == second
    assert (
        "different job" in problems(server.api.post(JOBS, json={**job, "seed": 1}, headers=headers))["Idempotency-Key"]
    )
    server.wait_until_ended(first)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"train": {"steps": 0}}, "train.steps"),
        ({"train": {"stepz": 1}}, "train.stepz"),
        ({"method": {"kind": "full", "rank": 8}}, "method.rank"),
        ({"data": [{"path": "dataset:0123456789abcdef"}]}, "data[0].path"),
        ({"data": [{"path": "dataset:../../runs"}]}, "data[0].path"),
        ({"data": [{"path": "photos"}]}, "data[0].path"),
        ({"model": {"base": "../models"}}, "model.base"),
        ({"name": "\ud800"}, "name"),
    ],
    ids=ascii,
)
def test_a_bad_job_gets_a_422_and_is_not_queued(server, bases, photos, change, field):
    before = server.api.get(JOBS).json()["total"]
    body = json.dumps(small_job(bases("sd15"), upload(server.api, photos), **change))
    for route in (JOBS, f"{JOBS}/check"):
        assert field in problems(server.api.post(route, content=body, headers={"Content-Type": "application/json"}))
    assert server.api.get(JOBS).json()["total"] == before


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"seed": NaN}'])
def test_a_body_that_is_no_job_gets_a_422(server, body):
    assert problems(server.api.post(JOBS, content=body, headers={"Content-Type": "application/json"}))


def test_a_job_reads_only_allowed_folders_also_through_links(server, bases, photos, tmp_path):
    def check(base, data):
        return server.api.post(f"{JOBS}/check", json=small_job(base, data))

    allowed = write_photos(bases.folder / "allowed photos")
    assert check(bases("sd15"), allowed).status_code == 200
    assert (
        "TINCT_ALLOWED_PATHS" in problems(check(shutil.copytree(bases("sd15"), tmp_path / "b"), allowed))["model.base"]
    )
    (allowed / "0.txt").unlink()
    (allowed / "0.txt").symlink_to(server.home / "secrets" / "token")
    for data in (photos, f"{allowed}/../../{photos.parent.name}/photos", allowed):
        assert "TINCT_ALLOWED_PATHS" in problems(check(bases("sd15"), data))["data[0].path"]


def test_data_sets_are_listed_read_and_edited(server, photos):
    shutil.copy(photos / "0.png", photos / "0.jpg")
    id = upload(server.api, photos).removeprefix("dataset:")
    assert server.api.get(DATASETS).json()["items"][0].items() >= {"id": id, "pictures": 6}.items()
    server.api.patch(f"{DATASETS}/{id}/captions", json={"0.png": "<b>ein Hund</b> 犬", "1.png": ""})
    captions = {image["file"]: image["caption"] for image in server.api.get(f"{DATASETS}/{id}").json()["images"]}
    assert [captions[file] for file in ("0.png", "0.jpg", "1.png")] == ["<b>ein Hund</b> 犬", "sks toy, view 0", None]
    assert "../x.png" in problems(server.api.patch(f"{DATASETS}/{id}/captions", json={"../x.png": "a"}))
    server.api.delete(f"{DATASETS}/{id}")
    assert server.api.get(f"{DATASETS}/{id}").status_code == 404


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["../../escape.png"], "not a file name"),
        (["a.png", "a.png/b.png"], "occurs twice"),
        (["a.txt"], "no pictures"),
        (["a.zip"], "cannot be unpacked"),
        (["a.zip", "a.png"], "zip alone"),
    ],
)
def test_a_bad_upload_is_refused_and_leaves_nothing(server, names, cause):
    before = set((server.home / "datasets").iterdir())
    response = server.api.post(DATASETS, files=[("files", (name, b"content")) for name in names])
    assert cause in problems(response)["files"]
    assert set((server.home / "datasets").iterdir()) == before
