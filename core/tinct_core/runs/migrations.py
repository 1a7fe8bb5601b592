"""Keeps the defaults of earlier releases for the runs that they stored, so that those resume unchanged."""

from tinct_core.config.job import Job
from tinct_core.config.options import Section
from tinct_core.runs.manifest import Manifest


def apply_old_defaults(job: Job, manifest: Manifest) -> None:
    """Gives each option that the job leaves unset the value that held when the run was made."""
    old: list[tuple[Section, str, object]] = []
    if manifest.format < 2:
        old += [(job.model, "caption_tokens", 75), *((source, "repeats", 1) for source in job.data)]
    if manifest.format < 3:
        old += [(job.train, "batch_size", 4), (job.samples, "every", 200), (job.output, "dtype", "fp16")]
        old += [(source, "upscale", True) for source in job.data]
        if job.train.epochs is None:
            steps = round(100 * manifest.files / (job.train.batch_size or 4))
            old.append((job.train, "steps", min(max(steps, 500), 2000)))
    if manifest.format < 4:
        samples: dict[str, object] = {"goal": "likeness", "prompt_scorer": "none", "class_prompts": [], "strengths": []}
        old += [(job.samples, key, value) for key, value in samples.items()]
        if job.method.is_full and manifest.base.entry.flow:
            old.append((job.output, "single_file", False))
    for section, key, value in old:
        if key not in section.model_fields_set:
            setattr(section, key, value)
