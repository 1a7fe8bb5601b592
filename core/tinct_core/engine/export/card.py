"""The model card."""

import re
import textwrap

from huggingface_hub import ModelCardData

from tinct_core.engine.methods import trains_base
from tinct_core.runs import Run, Verification


def model_card(run: Run, step: int, exported_name: str, verification: Verification) -> str:
    job, base = run.job, run.manifest.base
    full = trains_base(job)
    header = ModelCardData(
        base_model=base.source.label if base.source.revision else None,
        library_name="diffusers",
        pipeline_tag="text-to-image",
        tags=["text-to-image", "tinct", *([] if full else ["lora"])],
    )
    recipe = {
        "Base": base.source.label,
        "VAE": base.vae and base.vae.label,
        "Method": "full" if full else f"LoRA, rank {job.method.rank}, alpha {job.method.alpha:g}, {job.method.targets}",
        "Text encoders": "trained" if job.method.text_encoder else "frozen",
        "Clip skip": job.model.clip_skip > 1 and job.model.clip_skip,
        "Prediction": base.prediction,
        "Pictures": f"{len({each.sha256 for each in run.manifest.pictures})} at {job.train.resolution} px",
        "Trigger words": ", ".join(dict.fromkeys(each.trigger for each in job.data if each.trigger)),
        "Class prompt": job.prior and job.prior.prompt,
        "Length": f"{step} steps of {job.train.batch_size} pictures",
        "Optimizer": f"{job.train.optimizer} at {job.train.learning_rate:g}, {job.train.schedule}",
    }
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_plain(job.name)}",
        f"A {'full fine-tune of' if full else 'LoRA for'} {base.entry.title}, trained with Tinct.",
        _verdict(verification),
        *filter(None, [verification.caution]),
        "## Use",
        _code(_usage(run, exported_name)),
        *([] if full else ["For ComfyUI, put the file in `models/loras`; for A1111, in `models/Lora`."]),
        "## Training",
        "\n".join(["| | |", "|---|---|", *(f"| {key} | {_plain(value)} |" for key, value in recipe.items() if value)]),
        "The base's licence applies to this model too.",
    ]
    return "\n\n".join(sections) + "\n"


def _verdict(verification: Verification) -> str:
    if verification.problems:
        return f"**Not verified:** {_plain('; '.join(verification.problems))}."
    return (
        "**Verified.** Loaded by stock diffusers, it predicts what the trained weights predict: "
        f"the difference is {verification.error:.2%} of the change that training made."
    )


def _usage(run: Run, exported_name: str) -> str:
    job, base = run.job, run.manifest.base
    if trains_base(job):
        loading = [f"pipeline = DiffusionPipeline.from_pretrained({job.output.push_to or exported_name!r})"]
    else:
        loading = [
            f"pipeline = DiffusionPipeline.from_pretrained({base.source.label!r})",
            f"pipeline.load_lora_weights({job.output.push_to or '.'!r}, weight_name={exported_name!r})",
        ]
    prompt = (job.samples.prompts or [run.manifest.pictures[0].caption])[0]
    drawing = f"pipeline({prompt!r}, guidance_scale={job.samples.guidance:g}).images[0].save('sample.png')"
    return "\n".join(["from diffusers import DiffusionPipeline", "", *loading, drawing])


def _code(text: str) -> str:
    return textwrap.indent(text, "    ")  # No prompt can close an indented block, as it could a fenced one.


def _plain(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(str(text).split()))
