"""Converts sd-scripts' training settings: optimizer, learning rates, batch, length, intervals and previews."""

import math
from functools import partial
from typing import Any

from tinct_core.importers.common import training
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.importer import Script
from tinct_core.importers.common.readers import above_zero, count, integer, location, number, text, texts
from tinct_core.importers.common.rules import maps_if_set, split_keys
from tinct_core.importers.kohya.datasets import convert_data
from tinct_core.importers.kohya.network import convert_adapter, convert_lora_plus
from tinct_core.importers.kohya.rules import ADAFACTOR_ARGS, JOB, OPTIMIZER_ARGS
from tinct_core.importers.kohya.samples import convert_prompts

# Tinct's name for each optimizer_type, in lower case.
OPTIMIZERS = split_keys(
    {
        "adamw pagedadamw pagedadamw32bit torch.optim.adamw": "adamw",
        "adamw8bit pagedadamw8bit bitsandbytes.optim.adamw8bit": "adamw8bit",
        "adamwschedulefree schedulefree.adamwschedulefree": "adamw-schedule-free",
        "adafactor transformers.optimization.adafactor": "adafactor",
        "prodigy prodigyopt.prodigy": "prodigy",
        "lion lion_pytorch.lion": "lion",
        "sgd torch.optim.sgd": "sgd",
    }
)
OPTIMIZER_SWITCHES = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}


def convert_training(settings: SettingGroup, script: Script, processes: int, dataset: dict[str, Any] | None) -> None:
    """Converts a run's settings. `dataset` is a data set TOML that came with them."""
    settings.apply_rules(JOB)
    if not script.flow:
        settings.copy("model.vae", "vae", location)
    convert_data(settings, dataset)
    network_args = convert_adapter(settings, script) if script.adapter else None
    settings.job.options.setdefault("method.kind", "full")
    optimizer_args = _convert_optimizer(settings)
    _convert_learning_rates(settings, script)
    if network_args:
        convert_lora_plus(network_args)
    if "train.multires_noise_levels" in settings.job.options:
        _convert_multires_discount(settings)
    if "train.loss" in settings.job.options:
        _convert_huber(settings)
    step_ratio = _convert_batch(settings, processes)
    _convert_length(settings, step_ratio, processes)
    if settings.job.options.get("train.optimizer") != "adamw-schedule-free":
        _convert_schedule(settings, step_ratio, processes)
    elif warmup := optimizer_args.get("warmup_steps", count):  # sd-scripts then ignores its own schedule and warm-up.
        optimizer_args.set_option("train.warmup_steps", math.ceil(warmup * step_ratio), "warmup_steps")

    _convert_interval(settings, "train.checkpoint_every", "save", step_ratio)
    if "validation.split" in settings.job.options:
        settings.defaults["validate_every_n_epochs"] = None if settings.find("validate_every_n_steps") else 1
        _convert_interval(settings, "validation.every", "validate", step_ratio)
    settings.job.options["samples.prompts"] = []
    wanted = any(settings.get(f"sample_every_n_{unit}", number) for unit in ("steps", "epochs"))
    # A text that is still unread may be the file of prompts.
    if wanted or settings.is_on("sample_at_first") or settings.job.sources.unread:
        convert_prompts(settings, script.family)
    if settings.job.options["samples.prompts"]:
        _convert_interval(settings, "samples.every", "sample", step_ratio)
    if settings.find("huggingface_repo_id"):
        training.convert_repository(settings, "huggingface_repo_id")
        if settings.get_text("huggingface_repo_visibility") == "public":
            settings.mark_unsupported("huggingface_repo_visibility", "an import never publishes; set output.public")


def _convert_schedule(settings: SettingGroup, step_ratio: float, processes: int) -> None:
    key = "lr_scheduler_type" if settings.find("lr_scheduler_type") else "lr_scheduler"
    if training.convert_schedule(settings, key):
        _convert_warmup(settings, step_ratio, processes)
    if settings.get_text(key).lower() == "cosine_with_min_lr":
        settings.apply_rules({"lr_scheduler_min_lr_ratio": maps_if_set("train.schedule_floor", number)})
        if (settings.get("lr_scheduler_num_cycles", count) or 1) > 1:
            settings.report_unsupported("lr_scheduler_num_cycles", "the rate falls once, and does not rise again")


def _convert_multires_discount(settings: SettingGroup) -> None:
    key = "multires_noise_discount"
    if settings.get(key, number) == 0:
        settings.set_option("train.multires_noise_levels", 0, key, note="at a discount of 0 the noise is plain")
    else:
        settings.copy("train.multires_noise_discount", key, number)


def _convert_huber(settings: SettingGroup) -> None:
    schedule = settings.get_text("huber_schedule") or "snr"
    settings.set_option("train.huber_schedule", "constant" if schedule == "constant" else "snr", "huber_schedule")
    if schedule == "constant":
        threshold = settings.job.options["train.huber_c"] * (settings.get("huber_scale", above_zero) or 1)
        settings.set_option("train.huber_c", threshold, "huber_scale")
    elif schedule != "snr":
        settings.mark_unsupported("huber_schedule", "snr was taken, which also runs from 1 down to huber_c")


def _convert_learning_rates(settings: SettingGroup, script: Script) -> None:
    """Converts the denoiser's and the text encoders' learning rates, and whether the encoders train at all."""
    key = "unet_lr" if script.adapter and settings.find("unet_lr") else "learning_rate"
    lr = settings.get(key, number)
    only_text = "network_train_text_encoder_only"
    if settings.is_on(only_text) or not lr:
        message = "Tinct lacks training without the UNet; give the UNet a learning rate"
        settings.refuse(only_text if settings.find(only_text) and settings.is_on(only_text) else key, message)
    settings.set_option("train.learning_rate", lr, key)

    switches = ["train_text_encoder"]  # The settings that decide whether the text encoders train.
    trains_encoders = settings.is_on("train_text_encoder")
    if script.adapter and settings.is_on("network_train_unet_only"):
        trains_encoders, switches = False, ["network_train_unet_only"]
    steps = settings.get("max_train_steps", count) or 0
    stop = settings.get("stop_text_encoder_training", integer)
    if stop is not None:
        if stop <= 0:
            trains_encoders, switches = False, ["stop_text_encoder_training"]
        elif settings.find("max_train_epochs") or stop < steps:
            settings.mark_unsupported("stop_text_encoder_training", "the text encoder trains until the end")
    if trains_encoders:
        keys = [name if settings.find(name) else "learning_rate" for name in script.encoder_lrs]
        lrs = [settings.get(name, partial(_lr_of_encoder, index)) for index, name in enumerate(keys)]
        if settings.job.options.get("train.optimizer") == "prodigy":
            for name in (name for name, encoder_lr in zip(keys, lrs, strict=True) if encoder_lr not in (0, lr)):
                settings.report_unsupported(name, "Prodigy finds one step size, so all parts have the denoiser's rate")
            lrs = [encoder_lr and lr for encoder_lr in lrs]
        if trains_encoders := any(lrs):
            settings.set_option("train.text_encoder_learning_rate", lrs if len(set(lrs)) > 1 else lrs[0], *keys)
        else:
            switches += keys
    settings.set_option("method.text_encoder", trains_encoders, *switches)


def _lr_of_encoder(encoder: int, value: Any) -> float:
    """Reads one text encoder's learning rate. Of several values, the last serves all remaining encoders."""
    return number(texts(value)[: encoder + 1][-1])


def _convert_optimizer(settings: SettingGroup) -> SettingGroup:
    """Converts the optimizer. Returns its `optimizer_args`."""
    key = next((key for key in OPTIMIZER_SWITCHES if settings.is_on(key)), "optimizer_type")
    name = OPTIMIZER_SWITCHES.get(key) or settings.get_text(key)
    arguments = settings.arguments("optimizer_args")
    if not (optimizer := settings.look_up("optimizer", name, OPTIMIZERS, key)):
        return arguments
    settings.set_option("train.optimizer", optimizer, key)
    rules = ADAFACTOR_ARGS if optimizer == "adafactor" else OPTIMIZER_ARGS
    arguments.defaults["weight_decay"] = 0.01 if optimizer in ("adamw", "adamw8bit") else 0  # As in their classes.
    if optimizer == "adafactor":
        arguments.defaults |= {"scale_parameter": True, "relative_step": True}
        if arguments.is_on("relative_step") or arguments.is_on("warmup_init"):
            message = (
                "Tinct lacks Adafactor's relative_step, which is on by default and with warmup_init; "
                "add relative_step=False, and give a learning rate and a schedule"
            )
            settings.refuse("optimizer_args", message)
    arguments.apply_rules(rules)
    arguments.classify_remaining(rules)
    return arguments


def _convert_batch(settings: SettingGroup, processes: int) -> float:
    """Sets the batch size over all devices. Returns the step ratio: Tinct's steps for each of sd-scripts'."""
    batch: int = settings.job.options["train.batch_size"] * processes * training.accumulation(settings)
    # Half of sd-scripts' pictures are class pictures, which Tinct does not count.
    pictures_per_example = 2 if "prior.path" in settings.job.options else 1
    subjects = math.ceil(batch / pictures_per_example)
    settings.set_option("train.batch_size", subjects, "gradient_accumulation_steps")
    if batch % pictures_per_example:
        settings.job.notes.append(
            f"A step of sd-scripts has {batch} picture(s), class pictures included. One of Tinct's has {subjects} of "
            "each kind, so it takes fewer steps to show the same pictures."
        )
    return batch / pictures_per_example / subjects


def _convert_length(settings: SettingGroup, step_ratio: float, processes: int) -> None:
    """Converts the run's length. `max_train_epochs` overrides `max_train_steps`, and that the GUI's `epoch`."""
    if epochs := settings.get("max_train_epochs", count):
        settings.set_option("train.epochs", epochs, "max_train_epochs")
    elif settings.find("max_train_steps") or not (epochs := settings.get("epoch", count)):
        steps = settings.get("max_train_steps", count) or 0
        settings.set_option("train.steps", math.ceil(step_ratio * steps), "max_train_steps")
    else:
        note = f"the GUI works out the steps for one GPU, and each of {processes} runs them" if processes > 1 else ""
        settings.set_option("train.epochs", epochs * processes, "epoch", note=note)


def _steps_or_share(value: Any) -> float:
    """Reads a number of steps, a fraction of the run, or a percentage such as `5%`."""
    amount = text(value)
    return number(amount[:-1]) / 100 if amount.endswith("%") else number(amount)


def _convert_warmup(settings: SettingGroup, step_ratio: float, processes: int) -> None:
    """Converts the warm-up: sd-scripts' `lr_warmup_steps`, or else the GUI's percentage `lr_warmup`."""
    key, amount = "lr_warmup_steps", settings.get("lr_warmup_steps", _steps_or_share) or 0
    if amount >= 1 and not settings.get_text(key).endswith("%"):
        note = f"sd-scripts' warm-up passes {processes} times as fast on {processes} devices" if processes > 1 else ""
        settings.set_option("train.warmup_steps", math.ceil(amount * step_ratio / processes), key, note=note)
        return
    if not amount:
        key, amount = "lr_warmup", (settings.get("lr_warmup", number) or 0) / 100
    if not amount:
        return
    job = settings.job
    if steps := job.options.get("train.steps") or job.epochs_to_steps(job.options.get("train.epochs", 0)):
        settings.set_option("train.warmup_steps", round(amount * steps), key)
    else:
        way_out = f"give them, or set train.warmup_steps to {amount * 100:g}% of the steps that `tinct check` shows"
        settings.mark_unsupported(key, f"the pictures are not here to be counted; {way_out}")


def _convert_interval(settings: SettingGroup, option: str, action: str, step_ratio: float) -> None:
    """Converts `ACTION_every_n_epochs`, or else `ACTION_every_n_steps`."""
    training.convert_interval(settings, option, f"{action}_every_n_epochs")
    if option not in settings.job.options and (steps := settings.get(f"{action}_every_n_steps", count)):
        settings.set_option(option, math.ceil(steps * step_ratio), f"{action}_every_n_steps")
