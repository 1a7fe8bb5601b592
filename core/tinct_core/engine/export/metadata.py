"""The metadata by which A1111, ComfyUI's add-ons and model managers know a file."""

import json
from collections import Counter

from tinct_core.runs import Run

TAGS_KEPT = 1000


def modelspec(run: Run, kind: str = "") -> dict[str, str]:
    job, base = run.job, run.manifest.base
    return {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": base.entry.modelspec[base.prediction == "v_prediction"] + kind,
        "modelspec.implementation": base.entry.implementation,
        "modelspec.title": job.name,
        "modelspec.resolution": f"{job.side}x{job.side}",
    }


def adapter_metadata(run: Run, step: int, rank: int, alpha: float) -> dict[str, str]:
    job, base = run.job, run.manifest.base
    velocity = base.prediction == "v_prediction"
    tags = Counter(tag.strip() for each in run.manifest.pictures for tag in each.caption.split(",") if tag.strip())
    fields = {
        "format": "pt",
        **modelspec(run, "/lora"),
        "modelspec.prediction_type": base.prediction and ("v" if velocity else "epsilon"),
        "ss_base_model_version": base.entry.kohya_version[velocity],
        "ss_v2": base.entry.kohya_version[velocity].startswith("sd_v2"),
        "ss_sd_model_name": base.source.label,
        "ss_output_name": job.name,
        "ss_network_module": "networks.lora" if job.method.kind == "lora" else "lycoris.kohya",
        "ss_network_dim": rank,
        "ss_network_alpha": alpha,
        "ss_zero_terminal_snr": base.zero_terminal_snr,
        "ss_clip_skip": job.model.clip_skip,
        "ss_resolution": (job.side, job.side),
        "ss_steps": step,
        "ss_learning_rate": job.train.learning_rate,
        "ss_seed": job.seed,
        "ss_num_train_images": run.manifest.epoch_size,
        "ss_tag_frequency": json.dumps({"data": dict(tags.most_common(TAGS_KEPT))}),
    }
    return {key: str(value) for key, value in fields.items() if value is not None}
