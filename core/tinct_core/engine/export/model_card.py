"""Writes an export's README.md: a model card with the verdict of verification, example code and the settings."""

import re
import textwrap
from collections.abc import Sequence

from huggingface_hub import ModelCardData

from tinct_core.engine.export.formats import Format
from tinct_core.engine.export.full_model import DenoiserFile
from tinct_core.engine.export.metadata import triggers
from tinct_core.engine.model.training_module import live_encoders
from tinct_core.models import Base
from tinct_core.runs.run import ExportRecord, Run
from tinct_core.system.wording import ADAPTER_TITLES

HUB_LICENCES = ("apache-2.0", "creativeml-openrail-m", "openrail++")
"""The licences of known bases for which the Hub has an id. It lists any other as "other", with its name."""


def model_card(formats: Sequence[Format], step: int, record: ExportRecord) -> str:
    """Returns the Markdown of the card, with the Hub's YAML header."""
    run = formats[0].run
    job, base = run.job, run.manifest.base
    known = base.entry.known_base(base.source.repository or "")
    licence = known.licence if known else None
    header = ModelCardData(
        base_model=base.source.repository,
        library_name="diffusers",
        pipeline_tag="text-to-image",
        license=licence and (licence if licence in HUB_LICENCES else "other"),
        license_name=None if licence in HUB_LICENCES else licence,
        tags=["text-to-image", "tinct", *([] if job.method.is_full else [job.method.kind])],
    )
    method = "full fine-tune of" if job.method.is_full else f"{ADAPTER_TITLES[job.method.kind]} for"
    rows = [f"| {key} | {_escaped(text)} |" for key, text in _training_table(run, step).items() if text]
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_escaped(job.name)}",
        f"A {method} {base.entry.title}, trained with Tinct.",
        _verdict(formats, record),
        *filter(None, [record.verification.caution]),
        "## Use",
        *_usage(formats),
        "## Training",
        "\n".join(["| | |", "|---|---|", *rows]),
        _terms(base, licence),
    ]
    return "\n\n".join(sections) + "\n"


def _terms(base: Base, licence: str | None) -> str:
    """Says which licence applies. If the base's own is not known, it names those of the family."""
    if licence:
        return f"The base's licence, `{licence}`, applies to this model too."
    licences = " or ".join(dict.fromkeys(f"`{known.licence}`" for known in base.entry.bases))
    return f"The base's licence applies to this model too. {base.entry.title} itself is under {licences}."


def _training_table(run: Run, step: int) -> dict[str, object]:
    """Returns the rows of the table of settings. A row whose value is false is left out."""
    job, base, method, start = run.job, run.manifest.base, run.job.method, run.manifest.start
    shape = [] if method.is_full else [f"rank {method.rank}, alpha {method.alpha:g}, {method.targets}"]
    shape.append(f"rank {method.conv_rank} for convolutions" * bool(method.conv_rank))
    shape.append("rank-stabilized (the file includes that scale)" * method.rank_stabilized)
    return {
        "Base": base.source.label,
        "VAE": base.vae and base.vae.label,
        "Base in training": job.model.quantize != "none" and f"quantised to {job.model.quantize}",
        "Weights in training": job.train.weights == "bf16" and "bf16, with stochastic rounding",
        "Training adapter": base.training_adapter and f"{base.training_adapter.label}, which is not part of the model",
        "Continued from": start and f"{start.name}, at its own ranks and scales",
        "New layers, if any" if start else "Adapter": not method.is_full and ", ".join(filter(None, shape)),
        "Text encoders": "trained" if method.text_encoder else "frozen",
        "Clip skip": job.model.clip_skip > 1 and job.model.clip_skip,
        "Prediction": base.prediction,
        "Zero terminal SNR": base.zero_terminal_snr and "yes",
        "Pictures": f"{len({picture.sha256 for picture in run.manifest.pictures})} at {job.train.resolution} px",
        "Trigger words": ", ".join(triggers(job)),
        "Class prompt": job.output.captions and job.prior and job.prior.prompt,
        "Length": f"{step} steps of {job.train.batch_size} pictures",
        "Optimizer": f"{job.train.optimizer} at {job.train.learning_rate:g}, {job.train.schedule}",
        "LoRA+ ratio": job.train.lora_plus_ratio != 1 and f"{job.train.lora_plus_ratio:g}",
        "EMA decay": job.train.ema_decay,
    }


def _verdict(formats: Sequence[Format], record: ExportRecord) -> str:
    if (verification := record.verification).problems:
        return f"**Not verified:** {_escaped('; '.join(verification.problems))}."
    if not record.probed:
        return "**Read back.** Its tensors are the trained weights. It has not been loaded and run."
    loaders = " and by ".join(dict.fromkeys(format.loader for format in formats))
    return (
        f"**Verified.** Loaded by {loaders}, it predicts what the trained weights predict: "
        f"the difference is {verification.error:.2%} of the change that training made."
    )


def _usage(formats: Sequence[Format]) -> list[str]:
    stock = next((format for format in formats if format.loader == Format.loader), None)
    usage = [_code_block(_diffusers_example(stock)) if stock else "diffusers cannot load this kind of adapter."]
    if single := next((format for format in formats if format.comfyui_folder), None):
        usage.append(f"For ComfyUI, put {_escaped(single.name)} in `models/{single.comfyui_folder}`.")
        if isinstance(single, DenoiserFile):
            trained = " and ".join(f"`model/{name}/model.safetensors`" for name in live_encoders(single.run))
            usage.append(
                "It is the denoiser alone, so load the base's VAE and text encoders beside it."
                + f" CLIP was trained too: use {trained} in place of the base's." * bool(trained)
            )
    return usage


def _diffusers_example(exported: Format) -> str:
    """Returns Python code that loads the export with diffusers and generates a picture."""
    job, base = exported.run.job, exported.run.manifest.base
    classes = ["DiffusionPipeline"]
    if job.method.is_full:
        loading = [f"pipeline = DiffusionPipeline.from_pretrained({job.output.push_to or exported.name!r})"]
    else:
        if base.parts and base.entry.flow:
            classes.append(denoiser := base.entry.components[base.entry.denoiser].class_name)
            config = f"config={base.parts.label!r}, subfolder='transformer'"
            loading = [
                f"transformer = {denoiser}.from_single_file({base.source.label!r}, {config})",
                f"pipeline = DiffusionPipeline.from_pretrained({base.parts.label!r}, transformer=transformer)",
            ]
        elif base.parts:
            classes = [base.entry.pipeline]
            loading = [f"pipeline = {base.entry.pipeline}.from_single_file({base.source.label!r})"]
        else:
            loading = [f"pipeline = DiffusionPipeline.from_pretrained({base.source.label!r})"]
        loading.append(f"pipeline.load_lora_weights({job.output.push_to or '.'!r}, weight_name={exported.name!r})")
        if changes := exported.model.scheduler_changes():
            config = "pipeline.scheduler.config" + "".join(f", {key}={value!r}" for key, value in changes.items())
            classes.append("EulerDiscreteScheduler")
            loading.append(f"pipeline.scheduler = EulerDiscreteScheduler.from_config({config})")
    guidance = base.entry.guidance_arguments.format(f"{job.samples.guidance:g}")
    options = f"num_inference_steps={job.samples.steps}, {guidance}"
    generating = f"pipeline(prompt={_example_prompt(exported.run)!r}, {options}).images[0].save('sample.png')"
    return "\n".join([f"from diffusers import {', '.join(classes)}", "", *loading, generating])


def _example_prompt(run: Run) -> str:
    """Returns the prompt of the card's code. A preview's prompt is as private as a caption, and by default is one."""
    if run.job.output.captions:
        return (run.job.samples.prompts or [run.manifest.pictures[0].caption])[0]
    return next(iter(triggers(run.job)), "your prompt")


def _code_block(text: str) -> str:
    return textwrap.indent(text, "    ")  # No prompt can close an indented block, as it could a fenced one.


def _escaped(text: object) -> str:
    """Returns a user's text on one line, with all that Markdown or HTML would interpret escaped."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(str(text).split()))
