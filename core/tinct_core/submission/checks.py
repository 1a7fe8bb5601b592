"""Checks a job's options against each other and against its base model, for errors and for warnings."""

import math
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from tinct_core.config.dotted_names import options_of, unmet_conditions
from tinct_core.config.job import Job, Train
from tinct_core.config.optimizers import OPTIMIZERS
from tinct_core.config.values import HUB_ID
from tinct_core.data.caption_syntax import WILDCARD
from tinct_core.data.captions import mentions
from tinct_core.models import Base
from tinct_core.runs.manifest import Manifest
from tinct_core.runs.recommendation import can_stop_early
from tinct_core.system.errors import Problem, Refusal, refuse_if_any

MAX_EPOCH_SIZE = 100_000_000
"""The engine shuffles an epoch as a whole. One of half this size takes 6 s, and 330 MB for a moment."""
MAX_CAPTIONS = 5_000_000
"""Each is encoded and cached before the first step. The largest data set has fewer with the default variants."""


def check_options(job: Job, base: Base) -> None:
    """Refuses options that do not fit each other or the base."""
    training = [*_inapplicable_options(job, base), *_encoder_problems(job, base), *_method_problems(job)]
    training += [*_prior_problems(job), *_optimizer_problems(job.train), *_noise_problems(job.train)]
    refuse_if_any([*training, *_preview_problems(job, base), *_output_problems(job), *_hardware_problems(job)])


def _inapplicable_options(job: Job, base: Base) -> Iterator[Problem]:
    set_options = options_of(job, set_only=True)
    for name, condition in unmet_conditions(job, base.entry.facts):
        if name in set_options:
            yield Problem(name, f"applies only where {condition}; remove it")


def _encoder_problems(job: Job, base: Base) -> Iterator[Problem]:
    if job.model.clip_skip > base.text_layers:
        yield Problem("model.clip_skip", f"the text encoder has only {base.text_layers} layers")
    field, rates = "train.text_encoder_learning_rate", job.train.text_encoder_learning_rate
    encoders = len(base.entry.trainable_encoders)
    distinct_rates = set(rates if isinstance(rates, list) else [rates])
    if job.method.text_encoder and not encoders:
        cause = f"{base.entry.title}'s text encoder is a language model, and only CLIP can be trained; remove this"
        yield Problem("method.text_encoder", cause)
    elif isinstance(rates, list) and len(rates) != encoders:
        cause = f"{base.entry.title} has {encoders} text encoder(s) to train; give one learning rate, or one for each"
        yield Problem(field, cause)
    elif distinct_rates == {0}:
        yield Problem(field, "is zero, so no encoder would train; raise it, or remove it and method.text_encoder")
    elif job.train.optimizer == "prodigy" and not distinct_rates <= {None, 0, job.train.learning_rate or 1}:
        cause = "must be train.learning_rate or 0 where train.optimizer is prodigy, which finds one step size for all"
        yield Problem(field, f"{cause}; remove it")


def _method_problems(job: Job) -> Iterator[Problem]:
    if job.method.kind == "full" and job.model.quantize not in ("auto", "none"):
        yield Problem("model.quantize", "applies to a frozen base, and there is none if method.kind is full; remove it")
    if job.method.conv_alpha and not job.method.conv_rank:
        yield Problem("method.conv_alpha", "applies only with method.conv_rank; set that, or remove this")


def _prior_problems(job: Job) -> Iterator[Problem]:
    if not (job.prior and job.preserves_output):
        return
    triggers = [source.trigger for source in job.data if source.trigger]
    if job.method.is_full:
        cause = "output compares with the frozen base, and there is none if method.kind is full"
        yield Problem("prior.kind", f"{cause}; use pictures, or train an adapter")
    if not triggers:
        cause = "is required where prior.kind is output, which puts prior.prompt in its place"
        yield Problem("data[0].trigger", f'{cause}; give the words that name the subject, such as "sks dog"')
    if not (job.prior.prompt or "").strip():
        yield Problem("prior.prompt", 'is required where prior.kind is output; give the class, such as "dog"')
    elif any(mentions(job.prior.prompt or "", trigger) for trigger in triggers):
        cause = "holds the trigger, so the subject itself would be kept from being learned"
        yield Problem("prior.prompt", f'{cause}; give the class alone, such as "dog"')


def _optimizer_problems(train: Train) -> Iterator[Problem]:
    where = f"where train.optimizer is {train.optimizer}"
    if train.optimizer == "prodigy" and train.lora_plus_ratio != 1:
        yield Problem("train.lora_plus_ratio", f"must be 1 {where}, which finds one step size for all; remove it")
    if train.weights == "bf16" and not OPTIMIZERS[train.optimizer].per_tensor:
        yield Problem("train.weights", f"must be fp32 {where}, which measures all the weights at once; remove it")
    if OPTIMIZERS[train.optimizer].averages:
        if train.schedule != "constant":
            yield Problem("train.schedule", f"must be constant {where}, whose average replaces a schedule; remove it")
        if train.ema_decay:
            yield Problem("train.ema_decay", f"must be 0 {where}, which averages the weights itself; remove it")
        if train.optimizer_args and train.optimizer_args.betas and not train.optimizer_args.betas[0]:
            yield Problem("train.optimizer_args.betas", f"must not start with 0 {where}; 0.9 is usual")


def _noise_problems(train: Train) -> Iterator[Problem]:
    if train.min_timestep >= train.max_timestep:
        yield Problem("train.min_timestep", f"must be below train.max_timestep, which is {train.max_timestep}")


def _preview_problems(job: Job, base: Base) -> Iterator[Problem]:
    guidance = base.sampling.guidance if job.samples.guidance is None else job.samples.guidance
    if job.samples.negative_prompt and base.entry.passes_per_step(guidance, base.distilled) == 1:
        if base.entry.passes_per_step(math.inf, base.distilled) == 1:
            cause = f"has no effect on {base.source.label}, which samples without classifier-free guidance; remove it"
        else:
            cause = f"has no effect at a guidance of {guidance:g}; remove it, or raise samples.guidance"
        yield Problem("samples.negative_prompt", cause)
    for key, scorer in (("scorer", job.samples.scorer), ("prompt_scorer", job.samples.prompt_scorer or "none")):
        if not (scorer == "none" or HUB_ID.fullmatch(scorer) or Path(scorer).is_absolute()):
            yield Problem(f"samples.{key}", "is neither a Hub id such as owner/name, an absolute path, nor none")
    if job.samples.patience and (job.samples.prompts == [] or not job.samples.has_scorer):
        yield Problem("samples.patience", "needs previews and their scores; turn those on, or remove this")


def _output_problems(job: Job) -> Iterator[Problem]:
    if job.output.public and not job.output.push_to:
        yield Problem("output.public", "applies only with output.push_to; set that, or remove this")
    if "wandb" in job.output.trackers and not find_spec("wandb"):
        yield Problem("output.trackers", "wandb is not installed; install Tinct with its extra: uv sync --extra wandb")


def _hardware_problems(job: Job) -> Iterator[Problem]:
    layouts, optimizer = job.hardware.layouts, job.train.optimizer
    strategy = layouts[0][0] if layouts else job.hardware.strategy
    if not layouts:
        way_out = "set hardware.strategy to zero1, zero2, zero3 or auto"
        yield Problem("hardware.offload", f"does not work with {strategy}; {way_out}")
    if strategy not in ("single", "ddp") and not OPTIMIZERS[optimizer].shards:
        cause = f"{optimizer} works on whole tensors and {strategy} cuts them up, which would change what is learned"
        other = "turn hardware.offload off" if job.hardware.strategy == "auto" else "set hardware.strategy to ddp"
        yield Problem("train.optimizer", f"{cause}; use adamw or lion, or {other}")
    if layouts and strategy not in ("single", "ddp") and job.train.weights == "bf16":
        field = "hardware.offload" if job.hardware.strategy == "auto" else "hardware.strategy"
        cause = f"{strategy} keeps fp32 weights, and train.weights is bf16 in this job"
        yield Problem(field, f"{cause}; remove this, or train a new run in fp32")
    if job.hardware.fused_backward is True and strategy != "single":
        yield Problem("hardware.fused_backward", "needs one device, with no strategy and no offload; remove it")
    elif job.hardware.fused_backward is True and not OPTIMIZERS[optimizer].per_tensor:
        yield Problem("hardware.fused_backward", f"does not work with {optimizer}, which needs all gradients at once")


def check_epoch_size(manifest: Manifest) -> None:
    """Refuses a new job whose repeats make an epoch too long to shuffle."""
    if manifest.epoch_size > MAX_EPOCH_SIZE:
        views = Counter[int]()
        for picture in manifest.pictures:
            views[picture.source or 0] += picture.repeats
        cause = f"make an epoch of {manifest.epoch_size:,} views, and {MAX_EPOCH_SIZE:,} is the most"
        remedy = "only their ratios matter, so divide them all by one number, and give the length as train.steps"
        raise Refusal.of(f"data[{views.most_common(1)[0][0]}].repeats", f"{cause}; {remedy}")


def check_caption_count(job: Job, manifest: Manifest) -> None:
    """Refuses a new job that has more variants of its captions than can be cached."""
    varied = {
        (picture.source, picture.file)
        for picture in manifest.pictures
        if job.data[picture.source or 0].varies_tags or WILDCARD.search(picture.markup or "")
    }
    captions = min(len(varied) * job.train.caption_variants, manifest.steps(job) * job.train.batch_size)
    if captions > MAX_CAPTIONS:
        cause = f"gives {captions:,} captions to encode and cache, and {MAX_CAPTIONS:,} is the most; lower it"
        raise Refusal.of("train.caption_variants", cause)


def warnings_about(job: Job, manifest: Manifest) -> Iterator[str]:
    """Yields warnings about settings that are allowed, but seldom meant."""
    steps, ranks = manifest.steps(job), job.hardware.world_size
    if (views := steps * job.train.batch_size) < manifest.epoch_size:
        yield f"The run ends after {views} of the {manifest.epoch_size} views that make one epoch."
    if skipped := [file for file in manifest.skipped if file.is_a_users_picture]:
        yield f"{len(skipped)} picture(s) are not trained on, such as {skipped[0].file}: {skipped[0].reason}."
    if (start := manifest.start) and (job.method.rank, job.method.alpha) != (start.ranks[0],) * 2:
        yield f"{start.name} keeps its own ranks and alphas; method.rank and method.alpha are for layers that it lacks."
    if job.train.warmup_steps > steps:
        yield f"The run ends after {steps} of its {job.train.warmup_steps} warm-up steps."
    if (patience := job.samples.patience) and not can_stop_early(job.samples, steps):
        every = (steps - 1) // (patience + 1)
        remedy = f"Set samples.every to {every:,} or less." if every else "The run is too short for that."
        yield (
            f"samples.patience cannot end this run early: it needs {patience + 1} rounds of previews between the first "
            f"step and the last, and there are {(steps - 1) // job.samples.every}. {remedy}"
        )
    if batch_size := batch_for_all_devices(job):
        yield (
            f"A step has {job.examples_per_step} picture(s) for {ranks} devices, so {ranks - job.examples_per_step} "
            f"would do nothing useful. Set train.batch_size = {batch_size} to use them all, or use fewer devices."
        )


def batch_for_all_devices(job: Job) -> int | None:
    """Returns the smallest batch size that gives every device a picture, or None if the job's already does.

    It is only suggested: the batch size changes what is learned, so it must not follow the hardware by itself.
    """
    ranks = job.hardware.world_size
    return math.ceil(ranks * job.train.batch_size / job.examples_per_step) if job.examples_per_step < ranks else None
