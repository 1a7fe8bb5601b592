"""Settling a job's defaults, and telling whether two jobs are the same recipe."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from pydantic.fields import FieldInfo

from tinct_core import defaults
from tinct_core.errors import Problem, Refusal, refuse_if_any
from tinct_core.job import Job
from tinct_core.jobfile import parse_job
from tinct_core.manifest import Manifest
from tinct_core.migrations import keep_old_meanings
from tinct_core.models import Base
from tinct_core.models.lora import StartingLora
from tinct_core.options import Only, Recipe, Section


def _options(section: Section, prefix: str = "") -> Iterator[tuple[str, Section, str, FieldInfo]]:
    """Each option and table: its dotted name, the table that holds it, its key there and its declaration."""
    for key, field in type(section).model_fields.items():
        yield prefix + key, section, key, field
        value = getattr(section, key)
        if isinstance(value, Section):
            yield from _options(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, Section):
                    yield from _options(item, f"{prefix}{key}[{index}].")


def _unmet(job: Job, base: Base) -> Iterator[tuple[str, Section, str, Only]]:
    facts = options_of(job) | {"family": base.family, "process": "flow matching" if base.entry.flow else "diffusion"}
    for name, section, key, field in _options(job):
        for only in field.metadata:
            if isinstance(only, Only) and facts[only.fact] not in only.values:
                yield name, section, key, only


def check_options(job: Job, base: Base) -> None:
    """Refuses options that do not fit each other or the base."""
    problems = [
        Problem(name, f"applies only where {only}; remove it")
        for name, section, key, only in _unmet(job, base)
        if key in section.model_fields_set
    ]
    if job.model.clip_skip > base.text_layers:
        problems.append(Problem("model.clip_skip", f"the text encoder has only {base.text_layers} layers"))
    refuse_if_any(
        [
            *problems,
            *_encoder_problems(job, base),
            *_method_problems(job),
            *_output_problems(job),
            *_hardware_problems(job),
        ]
    )


def _encoder_problems(job: Job, base: Base) -> Iterator[Problem]:
    field, rates = "train.text_encoder_learning_rate", job.train.text_encoder_learning_rate
    encoders = len(base.entry.trainable_encoders)
    if job.method.text_encoder and not encoders:
        cause = f"{base.entry.title}'s text encoder is a language model, and only CLIP can be trained; remove this"
        yield Problem("method.text_encoder", cause)
    elif isinstance(rates, list) and len(rates) != encoders:
        yield Problem(
            field, f"{base.entry.title} has {encoders} text encoder(s) to train; give one rate, or one for each"
        )
    elif rates in (0, [0] * encoders):
        yield Problem(field, "is zero, so no encoder would train; raise it, or remove it and method.text_encoder")
    elif job.train.optimizer == "prodigy" and set(rates if isinstance(rates, list) else [rates]) - {
        None,
        0,
        job.train.learning_rate or 1,
    }:
        yield Problem(field, "must be train.learning_rate or 0, since Prodigy finds one step size for all; remove it")


def _method_problems(job: Job) -> Iterator[Problem]:
    if job.method.kind == "full" and job.model.quantize not in ("auto", "none"):
        yield Problem("model.quantize", "applies to a frozen base, and a full fine-tune has none; remove it")
    if job.method.conv_alpha and not job.method.conv_rank:
        yield Problem("method.conv_alpha", "applies only with method.conv_rank; set that, or remove this")


def _output_problems(job: Job) -> Iterator[Problem]:
    if job.output.public and not job.output.push_to:
        yield Problem("output.public", "applies only with output.push_to; set that, or remove this")
    if "wandb" in job.output.trackers and not find_spec("wandb"):
        yield Problem("output.trackers", "wandb is not installed; install Tinct with its extra: uv sync --extra wandb")


def _hardware_problems(job: Job) -> Iterator[Problem]:
    strategy, optimizer = job.hardware.chosen_strategy, job.train.optimizer
    if job.hardware.offload and not strategy.startswith("zero"):
        yield Problem("hardware.offload", f"does not work with {strategy}; use zero1, zero2, zero3 or auto")
    if strategy not in ("single", "ddp") and not defaults.OPTIMIZERS[optimizer].elementwise:
        yield Problem(
            "train.optimizer",
            f"{optimizer} works on whole tensors and {strategy} cuts them up, which would change what is learned; "
            "use adamw or lion, or ddp without offload",
        )


def warnings_about(job: Job, manifest: Manifest) -> Iterator[str]:
    """What is allowed, but seldom meant."""
    steps, ranks = manifest.steps(job), job.hardware.world_size
    if (views := steps * job.train.batch_size) < manifest.epoch_size:
        yield f"The run ends after {views} of the {manifest.epoch_size} views that make one epoch."
    if left := [each for each in manifest.skipped if each.is_a_users_picture]:
        yield f"{len(left)} picture(s) are not trained on, such as {left[0].file}: {left[0].reason}."
    if (start := manifest.start) and (job.method.rank, job.method.alpha) != (start.ranks[0],) * 2:
        yield f"{start.name} keeps its own ranks and alphas; method.rank and method.alpha are for layers that it lacks."
    if job.train.warmup_steps > steps:
        yield f"The run ends after {steps} of its {job.train.warmup_steps} warm-up steps."
    if job.examples_per_step < ranks:
        yield (
            f"A step has {job.examples_per_step} picture(s) for {ranks} devices, so {ranks - job.examples_per_step} "
            "would do nothing useful. Raise train.batch_size, or use fewer devices."
        )


def settle(request: Job, manifest: Manifest) -> Job:
    """The job with every default that applies filled in, and no option that does not apply."""
    check_options(request, manifest.base)
    job = request.model_copy(deep=True)
    keep_old_meanings(job, manifest.format)

    def default(section: Section, key: str, value: object) -> None:
        if getattr(section, key) is None:
            setattr(section, key, value)

    if job.model.quantize == "auto":
        job.model.quantize = "none"
    if start := manifest.start:
        _continue(job, start, manifest.base)
    default(job.method, "alpha", float(job.method.rank))
    default(job.train, "resolution", manifest.base.resolution)
    if job.prior:
        default(job.prior, "images", 200 if job.prior.prompt else max(1, len(manifest.class_pictures)))
        if not job.prior.prompt and manifest.class_pictures_to_draw(job):
            cause = f"is required to draw class pictures, of which prior.path has {len(manifest.class_pictures)}"
            raise Refusal.of("prior.prompt", f'{cause}; give the class, such as "a photo of a dog"')
    default(
        job.train, "learning_rate", defaults.default_learning_rate(job.train.optimizer, job.method, manifest.base.entry)
    )
    default(job.train, "text_encoder_learning_rate", job.train.learning_rate)
    default(job.samples, "prompts", [manifest.pictures[0].caption])
    default(job.samples, "guidance", manifest.base.sampling.guidance)
    default(job.samples, "steps", manifest.base.sampling.steps)
    if job.train.epochs is None:
        default(
            job.train,
            "steps",
            defaults.default_steps(len({(each.source, each.file) for each in manifest.pictures}), job.train.batch_size),
        )

    fields = job.model_dump(exclude_none=True)
    for name, _, key, _ in _unmet(job, manifest.base):
        fields[name.partition(".")[0]].pop(key, None)
    return parse_job(fields)


def _continue(job: Job, start: StartingLora, base: Base) -> None:
    """What the job leaves open follows the LoRA that it starts from."""
    for key, value in (("rank", start.ranks[0]), ("text_encoder", bool(start.text_encoders))):
        if key not in job.method.model_fields_set:
            setattr(job.method, key, value)
    rates = job.train.text_encoder_learning_rate
    frozen = (
        [part for part, rate in zip(base.entry.trainable_encoders, rates, strict=True) if not rate]
        if isinstance(rates, list)
        else []
    )
    if lost := [part for part in start.text_encoders if part in frozen or not job.method.text_encoder]:
        cause = f"{start.name} adapts the {lost[0]}, and that would be lost; let it train too"
        raise Refusal.of("train.text_encoder_learning_rate" if frozen else "method.text_encoder", cause)


def learning_rates(job: Job, base: Base) -> dict[str, float]:
    """The peak rate of each part of the model that trains."""
    rates = {base.entry.denoiser: job.train.learning_rate}
    if job.method.text_encoder:
        given, encoders = job.train.text_encoder_learning_rate, base.entry.trainable_encoders
        rates |= zip(encoders, given if isinstance(given, list) else [given] * len(encoders), strict=True)
    return {part: rate for part, rate in rates.items() if rate}


def options_of(job: Job) -> dict[str, Any]:
    """Every option's value, by its dotted name."""
    values = {name: getattr(section, key) for name, section, key, _ in _options(job)}
    return {name: value for name, value in values.items() if name != "data" and not isinstance(value, Section)}


def _recipe(job: Job) -> dict[str, Any]:
    free = {name for name, _, _, field in _options(job) if Recipe(False) in field.metadata}
    return {name: value for name, value in options_of(job).items() if not free & {name, name.partition(".")[0]}}


def changes(old: Job, new: Job) -> dict[str, tuple[Any, Any]]:
    """The options that decide what is learned and differ between two settled jobs."""
    before, after = _recipe(old), _recipe(new)
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
