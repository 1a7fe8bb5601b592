"""Jobs outlive the processes that run them."""

import shutil

from tests.service import alive, upload
from tests.support import small_job, tinct, wait_for, write_job
from tinct_core.files import sha256
from tinct_core.jobs import State
from tinct_core.queue import MAX_INTERRUPTIONS, interrupt


def test_a_job_survives_a_killed_engine_a_killed_slot_and_an_emptied_redis(start_server, bases, photos, tmp_path):
    options = {"train": {"steps": 120, "checkpoint_every": 5}}
    unbroken = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos, **options))
    tinct("train", unbroken, "--output", tmp_path / "unbroken", check=True)

    server = start_server()
    id = server.submit(small_job(bases("sd15"), upload(server.api, photos), **options))
    for victim in ("tinct_core.engine", "tinct_worker.slot"):
        server.wait_for_step(id, server.job(id)["step"] + 15)
        [engine] = server.running("tinct_core.engine")
        assert not {"TINCT_TOKEN", "TINCT_REDIS_URL"} & set(engine.environ())
        server.running(victim)[0].kill()
        wait_for(lambda engine=engine: not alive([engine]), 5)
    server.press_ctrl_c()
    shutil.rmtree(server.home / "redis")

    server = start_server()
    assert server.wait_until_ended(id)["status"] == "succeeded"
    run = server.home / "runs" / id
    assert sha256(run / "output/model.safetensors") == sha256(tmp_path / "unbroken/output/model.safetensors")
    assert [row["step"] for row in server.api.get(f"/api/v1/jobs/{id}/metrics").json()] == list(range(1, 121))


def test_interruptions_are_retried_a_bounded_number_of_times():
    state = State(name="a", steps=1, created="2026-01-01T00:00:00Z", status="running")
    statuses = [interrupt(state, "it was killed") or state.status for _ in range(MAX_INTERRUPTIONS)]
    assert statuses == ["queued"] * (MAX_INTERRUPTIONS - 1) + ["failed"]
    assert "it was killed" in state.error


def test_a_job_on_two_devices_waits_for_both_and_survives_a_killed_rank(start_server, bases, photos):
    server = start_server("--devices", "2")
    dataset = upload(server.api, photos)

    def submit(devices, steps):
        options = {"train": {"steps": steps, "checkpoint_every": 5}, "hardware": {"devices": devices}}
        return server.submit(small_job(bases("sd15"), dataset, **options))

    small = submit(1, 10**6)
    server.wait_for_step(small, 1)  # Two idle slots may start jobs that arrive together in either order.
    large, too_large = submit(2, 60), submit(3, 1)
    server.wait_for_step(small, server.job(small)["step"] + 30)
    assert server.job(large)["status"] == "queued"
    server.api.post(f"/api/v1/jobs/{small}/cancel")
    server.wait_for_step(large, 6)
    server.running("spawn_main")[-1].kill()

    assert server.wait_until_ended(large)["status"] == "succeeded"
    assert "Rank 1 was ended by SIGKILL" in server.api.get(f"/api/v1/jobs/{large}/logs").text
    assert server.api.get(f"/api/v1/jobs/{large}/artifacts/report.json").json()["world_size"] == 2
    assert "the worker has 2" in server.wait_until_ended(too_large)["error"]
