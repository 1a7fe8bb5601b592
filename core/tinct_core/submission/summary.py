"""Describes a prepared job in plain sentences, for someone who has never trained a model."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence

from huggingface_hub import is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from tinct_core.config.job import Job
from tinct_core.config.values import HUB_ID
from tinct_core.data.folders import SourceFolder, are_worth_listing
from tinct_core.models import Base
from tinct_core.runs.job_defaults import PROMPT_SCORER
from tinct_core.runs.manifest import Manifest
from tinct_core.runs.preview_prompts import prompts_to_follow
from tinct_core.runs.recommendation import can_stop_early
from tinct_core.system.wording import ADAPTER_TITLES, counted

FOLDERS_SHOWN = 12
SCORER_WEIGHTS = "model.safetensors"


def model_files(base: Base) -> dict[str, str]:
    """Returns where each component is read from, by the name that users know it by."""
    adapter = base.training_adapter
    return base.component_locations() | ({"training adapter": adapter.location} if adapter else {})


def model_files_in_words(base: Base) -> Iterator[str]:
    """Yields one sentence for each location, naming the components that are read from it."""
    files = model_files(base)
    for location in dict.fromkeys(files.values()):
        *others, last = (component for component in files if files[component] == location)
        yield f"Reads the {', '.join(others) + ' and ' if others else ''}{last} from {location}."


def folders_in_words(folders: Sequence[SourceFolder], limit: int = FOLDERS_SHOWN) -> Iterator[str]:
    """Yields a sentence for each folder, unless they are all taken plainly."""
    if not are_worth_listing(folders):
        return
    has_several_sources = any(folder.source for folder in folders)
    for folder in folders[:limit]:
        source = f" of data[{folder.source}]" * has_several_sources
        yield f"{folder.title}{source}: {folder.in_words()}."
    if rest := folders[limit:]:
        training = sum(folder.pictures for folder in rest if not folder.left_out)
        left_out = sum(folder.pictures for folder in rest) - training
        yield f"Further folders: {counted(training, 'picture')} trained on, and {left_out:,} left out."


def _how_often_seen(manifest: Manifest, views: int) -> str:
    """Says how often training shows a picture, which depends on its repeats."""
    repeats = Counter[tuple[int | None, str]]()
    for picture in manifest.pictures:
        repeats[picture.source, picture.file] += picture.repeats
    fewest, most = (views * extreme(repeats.values()) / manifest.epoch_size for extreme in (min, max))
    if most < 1:
        return "less than once"
    if round(fewest) == round(most):
        return f"about {counted(round(most), 'time')}"
    return f"about {round(fewest):,} to {counted(round(most), 'time')}, by its repeats"


def _is_on_this_machine(scorer: str) -> bool:
    weights: object = f"{scorer}/{SCORER_WEIGHTS}"
    if HUB_ID.fullmatch(scorer):
        try:
            weights = try_to_load_from_cache(scorer, SCORER_WEIGHTS)
        except HFValidationError:  # An id that the Hub would refuse is not in its cache either.
            return False
    return isinstance(weights, str) and os.path.isfile(weights)  # noqa: PTH113 (`Path.is_file` can raise.)


def _why_missing(scorer: str) -> str | None:
    """Says why a scorer cannot be had, or returns None if it is on this machine or may be downloaded."""
    if _is_on_this_machine(scorer):
        return None
    if not HUB_ID.fullmatch(scorer):
        return f"{scorer} holds no {SCORER_WEIGHTS}"
    return f"{scorer} is not cached, and HF_HUB_OFFLINE is set" if is_offline_mode() else None


def _scores_prompts(job: Job, manifest: Manifest) -> bool:
    return job.samples.prompt_scorer != "none" and bool(prompts_to_follow(job, manifest.pictures))


def _scoring_in_words(job: Job, manifest: Manifest) -> str:
    """Returns the end of the sentence on previews. It promises scores only if the scorer is on this machine."""
    scorer, recommends = job.samples.scorer, "recommends the best checkpoint by them"
    if scorer == "none":
        return ""
    if job.samples.goal == "style" or _is_on_this_machine(scorer):  # A style is not recommended by likeness.
        return f", and {recommends}"
    if not (cause := _why_missing(scorer)):
        return f". If their scorer, {scorer}, can be downloaded, it {recommends}"
    if _scores_prompts(job, manifest) and not _why_missing(job.samples.prompt_scorer):
        return f". They are not scored for likeness, since {cause}"
    return f". They are not scored and no checkpoint is recommended, since {cause}"


def _other_scores_in_words(job: Job, manifest: Manifest) -> Iterator[str]:
    samples = job.samples
    if _scores_prompts(job, manifest):
        scorer, check = samples.prompt_scorer, "that prompts are still followed"
        if cause := _why_missing(scorer):
            yield f"Cannot check {check}, since {cause}."
        elif _is_on_this_machine(scorer):
            yield f"Checks with {scorer} {check}."
        else:
            size = " (815 MB)" * (scorer == PROMPT_SCORER)
            yield f"Downloads {scorer}{size} to check {check}, unless you set samples.prompt_scorer to none."
    if samples.class_prompts and samples.scorer != "none" and not _why_missing(samples.scorer):
        yield f"Also draws “{'” and “'.join(samples.class_prompts)}”, to see whether the subject bleeds into its class."
    if can_stop_early(samples, manifest.steps(job)):
        yield f"Stops early after {counted(samples.patience, 'round')} of previews that are worse than the best."


def job_in_words(job: Job, manifest: Manifest, folders: Sequence[SourceFolder]) -> Iterator[str]:
    """Yields the sentences of the summary that `tinct check` and the form show."""
    base, steps = manifest.base.entry.title, manifest.steps(job)
    pictures, side = manifest.files, round(max(math.prod(picture.bucket) for picture in manifest.pictures) ** 0.5)
    if job.method.kind == "full":
        yield f"Trains all of {base}, and gives a whole new model."
    else:
        adapter = ADAPTER_TITLES[job.method.kind]
        yield f"Trains a {adapter} of rank {job.method.rank} for {base}: a small file to use with it."
    shapes = len({picture.bucket for picture in manifest.pictures})
    held_out = f", and holds out {len(manifest.held_out)} to measure the loss on" if manifest.held_out else ""
    yield f"Learns from {counted(pictures, 'picture')} in {counted(shapes, 'shape')}, at up to {side} px{held_out}."
    yield f"The first picture's caption is “{manifest.pictures[0].caption}”."
    yield from folders_in_words(folders)
    often = _how_often_seen(manifest, views=steps * job.train.batch_size)
    yield f"Takes {counted(steps, 'step')} of {counted(job.train.batch_size, 'picture')}, so each is seen {often}."
    if job.prior and job.preserves_output:
        yield f"Preserves the class: with “{job.prior.prompt}” for the trigger, it must predict what the base does."
    elif job.prior:
        drawn = manifest.class_pictures_to_generate(job)
        yield f"Preserves the class with {counted(job.prior.images, 'picture')}, of which the base draws {drawn}."
    if job.samples.prompts:
        previews = counted(len(job.samples.prompts), "preview")
        size = " x ".join(map(str, job.preview_size))
        scored = _scoring_in_words(job, manifest)
        yield f"Draws {previews} of {size} every {counted(job.samples.every, 'step')}{scored}."
        yield from _other_scores_in_words(job, manifest)
    yield from model_files_in_words(manifest.base)
    machines = f" on each of {job.hardware.machines} machines" * (job.hardware.machines > 1)
    verb = "Needs" if job.hardware.world_size > 1 else "Runs on"  # The server may not have that many.
    yield f"{verb} {counted(job.hardware.devices, 'device')}{machines}, and verifies the file at the end."
