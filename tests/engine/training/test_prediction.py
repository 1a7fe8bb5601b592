"""What a UNet predicts is found from its weights, on small models that are trained here, one of each kind."""

import functools
import re

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from safetensors import safe_open

from tests import tiny
from tests.engine import ranks
from tests.engine.weights import identical, model_of, weights
from tests.support import free_port, picture, small_job, write_job
from tinct_core.config.job_file import parse_job
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.tasks.sample import sample_checkpoint
from tinct_core.engine.tasks.train import execute
from tinct_core.queue.tasks import SampleRequest
from tinct_core.runs.run import BaseFingerprint, GeneratedClassImages, Report, Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run
from tinct_core.system.errors import Refusal
from tinct_core.system.files import sha256

EPSILON, V = "epsilon", "v_prediction"
STEPS = 80


@torch.no_grad()
def _inputs(pipeline):
    pixels = torch.tensor(np.array([picture(seed=100 + index) for index in range(16)])).permute(0, 3, 1, 2)
    latents = pipeline.vae.encode(pixels / 127.5 - 1).latent_dist.mean * pipeline.vae.config.scaling_factor
    return latents, pipeline.encode_prompt(["a toy"] * 16, "cpu", 1, False)[0][:, :4]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """`learned(V, says=EPSILON)` is the folder of a model that learned the first, and whose config says the second."""
    folder = tmp_path_factory.mktemp("learned")

    @functools.cache
    def pipeline_of(kind, zero_terminal_snr):
        torch.manual_seed(0)
        pipeline, scheduler = (
            tiny.pipeline("sd15"),
            DDPMScheduler(**tiny.BETAS, rescale_betas_zero_snr=zero_terminal_snr),
        )
        (clean, text), optimizer = _inputs(pipeline), torch.optim.Adam(pipeline.unet.parameters(), 3e-3, fused=True)
        for _ in range(STEPS):
            noise, timesteps = torch.randn_like(clean), torch.randint(1000, (len(clean),))
            target = scheduler.get_velocity(clean, noise, timesteps) if kind == V else noise
            output = pipeline.unet(scheduler.add_noise(clean, noise, timesteps), timesteps, text).sample
            (output - target).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return pipeline

    @functools.cache
    def learned(kind, says, zero_terminal_snr=False):
        pipeline, path = pipeline_of(kind, zero_terminal_snr), folder / f"{kind}-{says}-{zero_terminal_snr}"
        pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config | {"prediction_type": says})
        pipeline.save_pretrained(path)
        return path

    return learned


def measured(run):
    """Returns the probe's three errors from the log, which must hold exactly one such line."""
    [line] = (line for line in run.log_file.read_text().splitlines() if "fits the weights" in line)
    return [float(number) for number in re.findall(r"noise=([\d.e-]+)", line)]


def digests(paths):
    return [sha256(path) for path in sorted(paths)]


def test_an_unmarked_v_prediction_file_is_trained_previewed_tried_and_exported_as_a_marked_one(
    train, learned, settings, tmp_path
):
    parts = learned(V, says=EPSILON)
    unmarked = tiny.save_single_file(parts, tmp_path / "unmarked.safetensors")
    marked = tiny.rewrite(unmarked, tmp_path / "marked.safetensors", extra={"v_pred": torch.empty(0)})
    job = {"method": {"kind": "full"}, "prior": {"prompt": "a toy", "images": 1}}
    job["samples"] = {"prompts": ["a"], "steps": 2, "every": 1}
    expected = train(model={"base": str(marked), "parts": str(parts)}, train={"steps": 2}, **job)
    for steps in (1, 2):
        run = train(into="run", model={"base": str(unmarked), "parts": str(parts)}, train={"steps": steps}, **job)

    assert len(measured(run)) == 3  # Once: the resumed run took the stored answer.
    assert (Run(run.path).manifest.base.prediction, run.read(Report).verified) == (V, True)
    assert run.read(GeneratedClassImages) == expected.read(GeneratedClassImages)
    assert identical(weights(run), weights(expected))
    assert digests(run.samples.iterdir()) == digests(expected.samples.iterdir())
    assert run.read(BaseFingerprint).fingerprint == model_of(Run(run.path)).fingerprint()
    with safe_open(run.output / "model.safetensors", "pt") as exported:
        assert ("v_pred" in set(exported.keys()), exported.metadata()["modelspec.prediction_type"]) == (True, "v")
    assert DiffusionPipeline.from_pretrained(run.output / "model").scheduler.config.prediction_type == V

    task = Run(tmp_path / "task")
    sample_checkpoint(
        Run(run.path), latest_checkpoint(run), SampleRequest(prompt="a", pictures=1), settings, Reporter(task)
    )
    assert sha256(task.samples / "step-000000-00.png") == sha256(run.samples / "step-000000-00.png")


@pytest.mark.parametrize(
    ("kind", "says", "zero_terminal_snr"),
    [(EPSILON, EPSILON, False), (EPSILON, V, False), (V, EPSILON, False), (V, EPSILON, True)],
)
@pytest.mark.export(False)
def test_a_folders_weights_overrule_its_config(train, learned, kind, says, zero_terminal_snr):
    run = train(model={"base": str(learned(kind, says, zero_terminal_snr))}, train={"steps": 1})
    assert model_of(Run(run.path)).load({}).objective(run.job.train).predicts_velocity == (kind == V)
    assert len(measured(run)) == (3 if kind == V else 1)  # One pass shows epsilon.


@pytest.mark.export(False)
def test_a_model_of_epsilon_loses_both_marks_of_v(train, learned, tmp_path):
    parts, markers = learned(EPSILON, says=EPSILON), {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
    file = tiny.rewrite(
        tiny.save_single_file(parts, tmp_path / "a.safetensors"), tmp_path / "b.safetensors", (), markers
    )
    base = train(model={"base": str(file), "parts": str(parts)}, train={"steps": 1}).manifest.base
    assert (base.prediction, base.zero_terminal_snr) == (EPSILON, False)


@pytest.mark.parametrize(("kind", "stated"), [(V, EPSILON), (EPSILON, V)])
def test_a_job_that_states_the_other_kind_stops_before_it_draws_or_trains(train, learned, kind, stated):
    model = {"base": str(learned(kind, says=EPSILON)), "prediction": stated}
    with pytest.raises(Refusal, match=f"model.prediction: is {stated}, but the weights of .* show {kind}"):
        train(model=model, prior={"prompt": "a toy", "images": 1})
    assert (list(train.run.metrics()), train.run.read(GeneratedClassImages).pictures) == ([], [])


@pytest.mark.parametrize(("family", "marked"), [("sd15", EPSILON), ("sd2", V), ("sdxl", EPSILON)])
@pytest.mark.export(False)
def test_random_weights_fit_neither_and_go_by_their_marks(train, bases, family, marked):
    run = train(model={"base": str(bases(family))}, train={"steps": 1})
    assert (run.manifest.base.prediction, min(measured(run)) > 0.95) == (marked, True)


@pytest.mark.export(False)
def test_precision_quantising_and_offloading_change_nothing_that_is_measured(train, learned):
    model = {"base": str(learned(V, says=EPSILON))}
    hardware = {"precision": "bf16", "offload_base": True}
    lean = train(model=model | {"quantize": "int8"}, train={"steps": 1}, hardware=hardware)
    assert measured(lean) == measured(train(model=model, train={"steps": 1}))


def test_all_ranks_and_the_launchers_export_take_the_answer(train, learned):
    job = {"train": {"steps": 1, "optimizer": "sgd"}}
    run = train(model={"base": str(learned(V, says=EPSILON))}, hardware={"devices": 2}, **job)
    expected = train(model={"base": str(learned(V, says=V))}, **job)
    assert next(run.metrics())["loss"] == pytest.approx(next(expected.metrics())["loss"], rel=1e-5)
    with safe_open(run.output / "model.safetensors", "pt") as exported:
        assert exported.metadata()["modelspec.prediction_type"] == "v"


@pytest.mark.exhaustive
def test_another_machine_takes_the_answer_also_when_it_resumes(train, learned, photos, tmp_path):
    for steps in (1, 2):
        fields = small_job(learned(V, says=EPSILON), photos, train={"steps": steps}, hardware={"machines": 2})
        job, port = write_job(tmp_path / "job.toml", fields), free_port()
        arguments = [
            (tmp_path / f"home-{number}", job, tmp_path / f"on-{number}", number, port, ()) for number in (0, 1)
        ]
        machines = [ranks.WARM.Process(target=ranks.machine, args=args) for args in arguments]
        for action in ("start", "join"):
            for machine in machines:
                getattr(machine, action)()
        assert [path.read_text() for path in tmp_path.glob("home-*.end")] == ["done", "done"]
    expected = train(model={"base": str(learned(V, says=V))}, train={"steps": 2})
    losses = [[row["loss"] for row in run.metrics()] for run in (Run(tmp_path / "on-0"), expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.export(False)
def test_a_run_that_an_earlier_release_stored_is_not_probed(train, learned, photos, settings, tmp_path):
    job = parse_job(small_job(learned(V, says=EPSILON), photos, train={"steps": 1}))
    with open_run(job, tmp_path / "run", FileAccess(settings, submitted=False)) as (run, _):
        run.manifest_file.write_text(run.manifest.model_copy(update={"format": 2}).model_dump_json())
        execute(Run(run.path), settings)
    assert (run.newest_checkpoint(), Run(run.path).manifest.base.prediction) == (1, EPSILON)
