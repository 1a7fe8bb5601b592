"""Turns a job as the user wrote it into everything that training needs, or refuses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tinct_core.config.job import Job
from tinct_core.data.caption_tokens import TokenLimit
from tinct_core.data.findings import collect_findings, merge_findings, summarize_findings
from tinct_core.data.folders import SourceFolder, folders_of_job
from tinct_core.data.holdout import hold_out
from tinct_core.data.records import Finding, Picture, Skipped
from tinct_core.models import Base, inspect_base
from tinct_core.models.lora.checks import starting_lora
from tinct_core.models.lora.files import weights_file
from tinct_core.planner.auto_options import left_open, resolve_auto_options
from tinct_core.planner.devices import DeviceSpec, local_device_spec
from tinct_core.planner.forecast import Forecast, forecast
from tinct_core.planner.workload import Workload
from tinct_core.runs.manifest import Manifest
from tinct_core.submission.access import FileAccess
from tinct_core.submission.checks import (
    batch_for_all_devices,
    check_caption_count,
    check_epoch_size,
    check_options,
    warnings_about,
)
from tinct_core.submission.job_data import scan_job, skipped_by_all
from tinct_core.submission.summary import job_in_words, model_files
from tinct_core.system.gpus import visible_gpus
from tinct_core.system.wording import counted


class CheckedImage(BaseModel):
    """One picture as it will be trained. The width and the height are its bucket's."""

    file: str
    caption: str
    repeats: int
    width: int
    height: int
    masked: bool
    preview: str | None = None
    mask_preview: str | None = None

    @classmethod
    def of(cls, picture: Picture) -> "CheckedImage":
        fields = picture.model_dump(include={"file", "caption", "repeats"})
        return cls(**fields, **picture.bucket._asdict(), masked=bool(picture.mask))


class JobCheck(BaseModel):
    """What `tinct check` and `POST /jobs/check` answer."""

    summary: list[str]
    family: str
    model_files: dict[str, str]
    """The file, folder or Hub id from which each component of the model is read."""
    steps: int
    strategy: str
    world_size: int
    batch_size_for_all_devices: int | None
    """The smallest batch size that leaves no device idle, or None if the job's leaves none idle."""
    forecast: Forecast | None
    """The predicted memory and time. It is None on a server that no worker has joined."""
    folders: list[SourceFolder]
    """What trains and what is left out, by folder."""
    images: list[CheckedImage]
    held_out: list[CheckedImage]
    class_images: list[CheckedImage]
    class_images_to_generate: int
    skipped: list[Skipped]
    findings: list[Finding]
    warnings: list[str]
    job: Job


@dataclass(frozen=True)
class PreparedJob:
    """A job that passed all checks, with its defaults resolved and its inputs read."""

    job: Job
    manifest: Manifest
    paths: dict[str, Path]
    """The files that the run will copy, by their SHA-256."""
    findings: list[Finding]
    warnings: list[str]
    workload: Workload
    forecast: Forecast | None
    folders: list[SourceFolder]

    @property
    def merged_findings(self) -> list[str]:
        return list(merge_findings(self.findings))

    @property
    def other_warnings(self) -> list[str]:
        """The warnings other than those that summarize `findings`."""
        summed_up = summarize_findings(self.findings)
        return [warning for warning in self.warnings if warning not in summed_up]

    @property
    def plan_reasons(self) -> list[str]:
        """Sentences on how the job will run, and why. If it does not fit, the warnings say so instead."""
        return self.forecast.reasons if self.forecast and self.forecast.fits else []

    def check(self) -> JobCheck:
        """Describes the job for the user."""
        job, manifest = self.job, self.manifest
        return JobCheck(
            summary=[*job_in_words(job, manifest, self.folders), *self.plan_reasons],
            family=manifest.base.family,
            model_files=model_files(manifest.base),
            steps=manifest.steps(job),
            strategy=self.forecast.setup.strategy if self.forecast else job.hardware.layouts[0][0],
            forecast=self.forecast,
            world_size=job.hardware.world_size,
            batch_size_for_all_devices=batch_for_all_devices(job),
            folders=self.folders,
            images=list(map(CheckedImage.of, manifest.pictures)),
            held_out=list(map(CheckedImage.of, manifest.held_out)),
            class_images=list(map(CheckedImage.of, manifest.class_pictures)),
            class_images_to_generate=manifest.class_pictures_to_generate(job),
            skipped=manifest.skipped,
            findings=self.findings,
            warnings=self.warnings,
            job=job,
        )


def prepare_job(request: Job, access: FileAccess, device_specs: Sequence[DeviceSpec] | None = None) -> PreparedJob:
    """Checks the job, reads its base model and pictures, resolves its defaults, and predicts its memory and time.

    `device_specs` are the devices that it might get. By default they are this machine's.
    """
    access.check_job(request)
    base, warnings = inspect_base(request.model, access.settings, access.check_model)
    check_options(request, base)

    start, paths = None, {}
    if location := request.method.start_from:
        start = starting_lora(location, base)
        paths[start.sha256] = weights_file(Path(location))
        warnings += start.warnings
    subjects, class_scan = scan_job(request, base.resolution, access)
    scans = [*subjects, class_scan]
    paths |= {digest: path for scan in scans for digest, path in scan.paths.items()}
    pictures, held_out = hold_out(subjects, request)
    manifest = Manifest(
        format=Manifest.NEWEST,
        base=base,
        pictures=pictures,
        held_out=held_out,
        start=start,
        class_pictures=class_scan.pictures,
        skipped=skipped_by_all(scans),
    )
    check_epoch_size(manifest)

    if device_specs is None and 0 < (gpus := len(visible_gpus())) < request.hardware.devices:
        warnings.append(f"This machine has only {counted(gpus, 'GPU')}. To train here, set hardware.devices = {gpus}.")
    device_specs = [local_device_spec(request.hardware.devices)] if device_specs is None else device_specs
    workload, notes = resolve_auto_options(device_specs, request, manifest)
    check_caption_count(workload.job, manifest)
    prediction = forecast(workload, device_specs) if device_specs else None
    job = workload.job
    if access.submitted and not (prediction and prediction.fits):
        job = left_open(job, request)  # The GPU that will run the job has not joined yet.

    findings = collect_findings(scans, _token_limits(job, base))
    warnings += [*notes, *(prediction.reasons if prediction and not prediction.fits else [])]
    warnings += [*summarize_findings(findings), *warnings_about(job, manifest)]
    folders = folders_of_job(subjects, class_scan, held_out)
    return PreparedJob(job, manifest, paths, findings, warnings, workload, prediction, folders)


def _token_limits(job: Job, base: Base) -> list[TokenLimit]:
    """Returns how many tokens of a caption each text encoder reads."""
    entry = base.entry
    if not entry.flow:
        return [TokenLimit("CLIP", job.model.caption_tokens, base.tokenizer_folder("tokenizer"))]
    limits = {}  # Keyed by title, so that SD3's two CLIPs count as one.
    for encoder, tokenizer, tokens in zip(entry.text_encoders, entry.tokenizers, entry.caption_tokens, strict=True):
        # CLIP, the only encoder that can train, spends two tokens on the marks for the start and the end.
        title, tokens = ("CLIP", tokens - 2) if encoder in entry.trainable_encoders else (encoder, tokens)
        limits[title] = TokenLimit(title, tokens, base.tokenizer_folder(tokenizer))
    return list(limits.values())
