"""Fills in the defaults of a job that depend on its base model, its method or its data."""

from tinct_core.config.dotted_names import unmet_conditions
from tinct_core.config.job import Job
from tinct_core.config.job_file import parse_job
from tinct_core.config.length import default_length
from tinct_core.config.optimizers import default_learning_rate
from tinct_core.config.options import Section
from tinct_core.data.caption_syntax import fill_placeholders
from tinct_core.models import Base
from tinct_core.models.lora.checks import StartingLora
from tinct_core.runs.manifest import Manifest
from tinct_core.runs.migrations import apply_old_defaults
from tinct_core.runs.preview_prompts import default_class_prompts
from tinct_core.system.errors import Refusal

STEPS_BETWEEN_PREVIEWS = 200
PROMPT_SCORER = "google/siglip-base-patch16-224"
CLASS_PICTURES = 200
STABILIZED_ALPHA = 4.0
"""With it, a rank-stabilized adapter of the default rank is scaled by 1, as a plain one is."""


def resolve_defaults(request: Job, manifest: Manifest) -> Job:
    """Returns the job with every default written out, and without the options that do not apply to it."""
    job = request.model_copy(deep=True)
    base = manifest.base
    apply_old_defaults(job, manifest)

    def default(section: Section, key: str, value: object) -> None:
        if getattr(section, key) is None:
            setattr(section, key, value)

    if job.model.quantize == "auto":  # The planner changes this later if the GPU is too small.
        job.model.quantize = "none"
    if job.train.weights == "auto":  # And this too. A run from before the option stays in fp32.
        job.train.weights = "fp32"
    if start := manifest.start:
        _follow_starting_lora(job, start, base)
    default(job.method, "alpha", STABILIZED_ALPHA if job.method.rank_stabilized else float(job.method.rank))
    default(job.train, "resolution", base.resolution)
    if job.prior and job.has_class_pictures:
        default(job.prior, "images", CLASS_PICTURES if job.prior.prompt else max(1, len(manifest.class_pictures)))
        if not job.prior.prompt and manifest.class_pictures_to_generate(job):
            cause = f"is required to draw class pictures, of which prior.path has {len(manifest.class_pictures)}"
            raise Refusal.of("prior.prompt", f'{cause}; give the class, such as "a photo of a dog"')
    default(job.train, "learning_rate", default_learning_rate(job.train.optimizer, job.method, base.entry))
    default(job.train, "text_encoder_learning_rate", job.train.learning_rate)
    default(job.samples, "prompts", [manifest.pictures[0].caption])
    if trigger := next((source.trigger for source in job.data if source.trigger), None):
        job.samples.prompts = [fill_placeholders(prompt, trigger) for prompt in job.samples.prompts]
    default(job.samples, "class_prompts", default_class_prompts(job))
    default(job.samples, "prompt_scorer", "none" if job.samples.scorer == "none" else PROMPT_SCORER)
    default(job.samples, "guidance", base.sampling.guidance)
    default(job.samples, "steps", base.sampling.steps)
    default(job.samples, "every", min(job.train.checkpoint_every, STEPS_BETWEEN_PREVIEWS))
    length = default_length(base.entry, manifest.files, manifest.epoch_size, job.train.batch_size)
    default(job.train, "batch_size", length.batch_size)
    if job.train.epochs is None:
        default(job.train, "steps", length.steps)

    fields = job.model_dump(exclude_none=True)
    for name, _condition in unmet_conditions(job, base.entry.facts):
        table, _, key = name.partition(".")
        fields[table].pop(key, None)
    return parse_job(fields)


def _follow_starting_lora(job: Job, start: StartingLora, base: Base) -> None:
    """Takes defaults from the LoRA in `method.start_from`. Refuses a job that would drop its text encoder layers."""
    for key, value in (("rank", start.ranks[0]), ("text_encoder", bool(start.text_encoders))):
        if key not in job.method.model_fields_set:
            setattr(job.method, key, value)
    rates, frozen = job.train.text_encoder_learning_rate, []
    if isinstance(rates, list):
        frozen = [encoder for encoder, rate in zip(base.entry.trainable_encoders, rates, strict=True) if not rate]
    if lost := [encoder for encoder in start.text_encoders if encoder in frozen or not job.method.text_encoder]:
        cause = f"{start.name} adapts the {lost[0]}, and that would be lost; let it train too"
        raise Refusal.of("train.text_encoder_learning_rate" if frozen else "method.text_encoder", cause)
