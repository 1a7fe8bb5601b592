"""Copies, prompt following and bleed; the sheet of strengths; and ending a run that gets worse."""

import json
import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFilter, ImageOps
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.engine import ranks
from tests.engine.inference.test_likeness import pixels, scorer  # noqa: F401
from tests.engine.weights import column
from tests.support import usually
from tinct_core.engine.checkpoint.saver import CheckpointSaver
from tinct_core.engine.inference.copies import CopyFinder, edge_map
from tinct_core.engine.inference.scorers import ContrastiveScorer, Embedder
from tinct_core.engine.inference.scoring import Scorer
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.tasks import train as train_task
from tinct_core.runs.likeness import MATCH
from tinct_core.runs.model_files import describe
from tinct_core.runs.preview_prompts import texts_to_tell_apart
from tinct_core.runs.run import EarlyStop, Progress, Report
from tinct_core.runs.scorecard import scorecard
from tinct_core.system import hub as hub_module
from tinct_core.system.errors import Failure, Refusal, Stopped

WORDS = ["<unk>", "toy", "on", "a", "beach", "</s>"]


def save_prompt_scorer(folder, kind="Siglip"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 6, "max_position_embeddings": 6, "bos_token_id": 0, "eos_token_id": 5}
    vision = sizes | {"image_size": 64, "patch_size": 16}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=vision)
    (model := getattr(transformers, f"{kind}Model")(config).eval()).logit_scale.data.fill_(3)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 5)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return model


def scene(seed, size=(256, 256)):
    shapes = np.random.default_rng(seed).integers(0, 256, (size[1] // 20, size[0] // 20, 3), dtype=np.uint8)
    return Image.fromarray(shapes).resize(size, Image.Resampling.BICUBIC)


def test_a_blurred_cropped_mirrored_copy_is_found_and_nothing_else():
    blank, photos = Image.new("RGB", (64, 64), "white"), [scene(0), scene(1, (360, 240))]
    find = CopyFinder(map(edge_map, [*photos, blank]))
    copy = ImageOps.mirror(photos[1].crop((150, 30, 330, 210))).filter(ImageFilter.GaussianBlur(3)).resize((96, 96))
    assert (find(copy) >= MATCH).tolist() == [False, True, False]
    assert find(photos[0])[0] == pytest.approx(1, abs=0.02)
    assert max(find(scene(2)).max(), find(blank).max()) < MATCH


@pytest.mark.parametrize("kind", usually(["Siglip", "CLIP"], "Siglip"))
def test_the_prompt_scorer_gives_the_models_own_logits(tmp_path, kind):
    model, picture = save_prompt_scorer(tmp_path, kind), scene(0, (64, 64))
    logits = ContrastiveScorer(str(tmp_path), ["a toy", "toy on a beach on a beach"])(picture)
    ids = torch.tensor([[3, 1, 5, 5, 5, 5], [1, 2, 3, 4, 2, 5]])
    values = torch.from_numpy(np.asarray(picture) / 127.5 - 1).float().permute(2, 0, 1)[None]
    expected = model(input_ids=ids, pixel_values=values).logits_per_image[0] - getattr(model, "logit_bias", 0)
    assert logits.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("hardware", usually([{}, {"devices": 2, "strategy": "fsdp"}], {}), ids=["single", "fsdp"])
@pytest.mark.export(False)
def test_a_round_has_every_score(train, scorer, photos, tmp_path, settings, hardware):  # noqa: F811
    save_prompt_scorer(folder := tmp_path / "siglip")
    samples = {"prompts": ["sks toy", "sks toy on a beach"], "steps": 1, "scorer": str(scorer)}
    run = train(
        data=[{"path": str(photos), "trigger": "sks toy"}],
        samples=samples | {"prompt_scorer": str(folder)},
        train={"steps": 1, "learning_rate": 0.05},
        hardware=hardware,
    )
    assert run.job.samples.class_prompts == ["toy", "toy on a beach"]
    base, trained = ([Image.open(path) for path in sorted(run.samples.glob(f"step-00000{step}-*"))] for step in (0, 1))
    pictures, embed = [Image.open(path) for path in photos.glob("*.png")], Embedder(str(scorer))
    references, texts = torch.stack(list(map(embed, pictures))), texts_to_tell_apart(run.job, run.manifest.pictures)
    assert texts[:2] == ["toy", "toy on a beach"]

    def likeness(previews):
        return (torch.stack(list(map(embed, previews))) @ references.T).mean().item()

    of_class, own, *of_captions = ContrastiveScorer(str(folder), texts)(trained[1])
    following = (own - max(of_class, *of_captions)).sigmoid().item()
    first, last = run.read(Report).likeness
    expected = likeness(trained[:2]), likeness(trained[2:]) - likeness(base[2:]), following
    assert (last.score, last.bleed, last.following) == pytest.approx(expected, abs=2e-4)
    assert (first.bleed, last.copies, 0 < last.match < MATCH) == (0, 0, True)

    # One step hardly moves a random model. So here training photos stand in for a preview and for the class's.
    context = SimpleNamespace(run=run, cache=settings.folder("cache"), reporter=Reporter(run))
    (scoring := Scorer(context)).load()
    scoring.score(2, [pictures[0], trained[1], *pictures[:2]])
    scoring.finish_round()
    overfitted, bleed = run.read(Report).likeness[-1], likeness(pictures[:2]) - likeness(base[2:])
    assert (overfitted.copies, overfitted.bleed) == pytest.approx((0.5, bleed), abs=1e-4)
    assert abs(bleed) > 1e-3


@pytest.mark.parametrize("missing", usually(["scorer", "prompt_scorer"], "prompt_scorer"))
@pytest.mark.export(False)
def test_a_missing_scorer_loses_only_its_own_score(train, scorer, tmp_path, missing):  # noqa: F811
    save_prompt_scorer(tmp_path / "siglip")
    samples = {"prompts": ["toy on a beach"], "class_prompts": ["toy"], "steps": 1}
    samples |= {"scorer": str(scorer), "prompt_scorer": str(tmp_path / "siglip"), missing: "owner/missing"}
    run = train(samples=samples, train={"steps": 1})
    card, has_likeness = scorecard(run, run.steps), missing != "scorer"
    present = [value is not None for value in (card.steps[1].score, card.steps[1].bleed, card.steps[1].following)]
    assert (present, card.steps[1].copies) == ([has_likeness, has_likeness, not has_likeness], 0)
    assert list(card.missing) == ["prompt following" if has_likeness else "likeness"]
    assert len(list(run.samples.iterdir())) == (4 if has_likeness else 2)


@pytest.mark.export(False)
def test_a_download_shows_its_progress_and_ends_on_a_pause(train, scorer, hub, monkeypatch):  # noqa: F811
    hub.repositories["owner/scorer"] = scorer
    update, advance, shown, ended = hub_module._Bar.update, Reporter.advance, [], threading.Event()

    def never_finishing(bar, count):
        try:
            while bar._logs and not ended.wait(0.05):
                update(bar, bar.total // 200)
        except Exception:
            ended.set()
            raise

    def pausing(reporter, *progress):
        advance(reporter, *progress)
        if (now := reporter._run.read(Progress)).stage == "downloading a scorer":
            shown.append(now.share_done)
            os.kill(os.getpid(), signal.SIGTERM)

    samples = {"prompts": ["toy"], "steps": 1, "scorer": "owner/scorer", "prompt_scorer": "none"}
    with monkeypatch.context() as patch:
        patch.setattr(hub_module._Bar, "update", never_finishing)
        patch.setattr(Reporter, "advance", pausing)
        with pytest.raises(Stopped, match="during the previews of step 0"):
            train(into="run", samples=samples, train={"steps": 1})
        assert ended.wait(5)
    assert 0 < shown[-1] < 1
    assert train.run.read(Report).likeness_error is None


@pytest.mark.parametrize("layout", usually(["single", "fsdp", "zero3", "full"], "single"))
@pytest.mark.export(False)
def test_scores_start_anew_with_other_prompts_beside_the_base_drawn_again(train, scorer, layout):  # noqa: F811
    def trained(into, prompt, steps):
        samples = {"prompts": [prompt], "class_prompts": ["toy"], "every": 1, "steps": 1, "goal": "style"}
        return train(
            into=into,
            samples=samples | {"scorer": str(scorer), "prompt_scorer": "none"},
            train={"steps": steps, "learning_rate": 1e-3 if layout == "full" else 0.05, "keep_checkpoints": 1},
            method={"kind": "full" if layout == "full" else "lora"},
            hardware={"devices": 2, "strategy": layout} if layout in ("fsdp", "zero3") else {},
        )

    before = trained("run", "a toy", 2).read(Report).likeness
    run, unchanged = trained("run", "a beach", 3), trained("unchanged", "a beach", 3)
    report, fresh = run.read(Report), unchanged.read(Report).likeness
    assert [at.step for at in report.likeness] == [0, 2, 3][layout == "full" :]
    for at in report.likeness:
        expected = fresh[at.step].score, None if layout == "full" else fresh[at.step].bleed
        assert (at.score, at.bleed) == pytest.approx(expected, abs=2e-4)
    if layout != "full":
        base, with_adapter = (pixels(unchanged.samples / f"step-00000{step}-00.png") for step in (0, 2))
        assert abs(pixels(run.samples / "step-000000-00.png") - base).max() <= 1 < abs(with_adapter - base).max()
    assert (report.earlier_scores[0].likeness, 2 in run.checkpoint_folders()) == (before, True)
    assert "Before the previews changed, step 2 was recommended" in scorecard(run, 3).reason


SCORES = [0.1, 0.6, 0.5, 0.4, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3]
WORSENING = {
    "samples": {"prompts": ["sks toy"], "every": 1, "steps": 1, "patience": 2, "strengths": [0.5, 1.0, 0.0]},
    "train": {"steps": 8, "learning_rate": 0.02, "keep_checkpoints": 1},
}
LAYOUTS = {
    "single": {},
    "full fsdp": {"hardware": {"devices": 2, "strategy": "fsdp"}, "method": {"kind": "full"}},
    "dora ddp": {"hardware": {"devices": 2}, "method": {"kind": "dora"}},
}


@pytest.mark.parametrize("layout", usually(LAYOUTS, "dora ddp"))
def test_a_run_that_gets_worse_ends_with_the_recommended_model_and_its_sheet(train, in_ranks, monkeypatch, layout):
    in_ranks(ranks.with_scores, SCORES)
    ranks.with_scores(0, SCORES, monkeypatch.setattr)
    rate = {"train": WORSENING["train"] | {"learning_rate": 1e-3}} if "full" in layout else {}
    run = train(**WORSENING | LAYOUTS[layout] | rate)
    card, output = scorecard(run, run.steps), describe(run, run.output)
    assert (column(run, "step"), card.stopped_at, card.recommended) == ([1, 2, 3], 3, 1)
    assert (output.step, output.check, run.read(Report).verified) == (1, "verified", True)
    assert card.reason in run.log_file.read_text()
    none, half, whole = (pixels(run.path / card.sheet[strength][0]) for strength in ("0", "0.5", "1"))
    base, preview = (pixels(run.samples / f"step-00000{step}-00.png") for step in (0, 1))
    assert max(abs(none - base).max(), abs(whole - preview).max()) <= 1
    assert 0 < abs(half - base).mean() < abs(whole - base).mean()


def test_it_ends_there_after_a_kill_too_and_goes_on_if_it_is_extended(train, monkeypatch):
    ranks.with_scores(0, SCORES, monkeypatch.setattr)
    delivered = []
    monkeypatch.setattr(train_task, "_export", lambda run, *_: delivered.append(train_task._checkpoint_to_deliver(run)))

    def die_at_step_3(saver, state, interim):
        if state.step == 3:
            raise Failure("killed")

    with monkeypatch.context() as patch, pytest.raises(Failure, match="killed"):  # noqa: PT012
        ranks.before(CheckpointSaver, "save", die_at_step_3, patch.setattr)
        train(into="run", **WORSENING)
    for steps, end in ((8, 3), (8, 3), (9, 5)):
        run = train(into="run", **WORSENING | {"train": WORSENING["train"] | {"steps": steps}})
        assert (column(run, "step")[-1], scorecard(run, steps).stopped_at, delivered.pop().step) == (end, end, 1)


def test_the_rounds_before_a_run_finished_do_not_end_its_extension(train, monkeypatch):
    ranks.with_scores(0, SCORES, monkeypatch.setattr)
    monkeypatch.setattr(train_task, "draw_sheet", lambda *_: None)
    for steps, delivered, stop in ((3, 3, None), (6, 1, EarlyStop(step=5, steps=6)), (5, 5, None)):
        run = train(into="run", **WORSENING | {"train": WORSENING["train"] | {"steps": steps}})
        assert (describe(run, run.output).step, run.read(Report).early_stop) == (delivered, stop)


@pytest.mark.export(False)
def test_another_goal_may_not_recommend_a_pruned_step(train, monkeypatch):
    ranks.with_scores(0, SCORES, monkeypatch.setattr)

    def with_goal(goal):
        samples = WORSENING["samples"] | {"goal": goal}
        return train(into="run", samples=samples, train=WORSENING["train"] | {"steps": 3})

    assert 1 not in with_goal("style").checkpoint_folders()
    with pytest.raises(Refusal, match="would recommend step 1, whose checkpoint is gone"):
        with_goal("subject")
