"""Converts what the trainers' scripts have in common: schedules, resolutions, intervals and pushing to the Hub."""

import math
from collections.abc import Mapping

from tinct_core.config.values import HUB_ID
from tinct_core.importers.common import flow, hardware
from tinct_core.importers.common.builder import Status
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.importer import Command, Script
from tinct_core.importers.common.readers import choice, integer, location, number, positive, size
from tinct_core.importers.common.rules import Automatic, MapsTo, Rule, Rules, Unsupported, maps_if_set

# Tinct's name for each of the other trainers' schedules.
SCHEDULES = {
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
    **{name: name for name in ("constant", "linear", "cosine", "cosine_with_restarts", "polynomial")},
}

# A schedule never falls if this option of it is zero.
FLAT_AT_ZERO = {
    "polynomial": "train.power",
    "cosine_with_restarts": "train.cycles",
    "cosine_with_min_lr": "train.cycles",
}

TRACKERS = choice({"tensorboard": ["tensorboard"], "wandb": ["wandb"], "all": ["tensorboard", "wandb"], "none": []})
OWN_BUCKETS = Automatic("Tinct lays out its own buckets")
RUN_FOLDER = Automatic("everything is written to the run folder")
PREVIEWS = Automatic("previews follow [samples], with Tinct's own seeds and the base's sampler")
SECRET = Automatic("never copied; Tinct reads HF_TOKEN and WANDB_API_KEY from its environment")
NO_DROPOUT = Unsupported("only a plain LoRA has dropout")
RESUME = Unsupported("another trainer's state cannot be resumed; name its weights in method.start_from or model.base")

COMMON = Rules(
    {
        **hardware.SHARED,
        "pretrained_model_name_or_path": MapsTo("model.base", location),
        "seed": MapsTo("seed", integer),
        "max_grad_norm": MapsTo("train.max_grad_norm", number),
        "noise_offset": maps_if_set("train.noise_offset", number),
        "output_dir logging_dir": RUN_FOLDER,
    }
)


def start_conversion(command: Command, script: Script) -> int:
    """Applies the script's defaults, and converts the devices. Returns the number of processes."""
    command.settings.defaults = {**script.defaults, **command.settings.defaults}
    command.settings.discard(script.ignores.split())
    return hardware.convert_devices(command.launcher)


def finish_conversion(command: Command, script: Script, rules: Mapping[str, Rule]) -> None:
    """Converts the flow and hardware settings, and gives a status to every setting that has none yet."""
    launcher, settings, job = command.launcher, command.settings, command.settings.job
    if script.flow:
        flow.convert(settings, script)
        rules = {**rules, **flow.rules(script)}
    hardware.convert_hardware(launcher, settings)
    job.remove_inapplicable(script.family)
    settings.report_unsupported_defaults(rules)
    launcher.classify_remaining(hardware.LAUNCHER)
    settings.classify_remaining(rules)
    # The scripts keep every checkpoint, unless they are given a limit.
    if "train.checkpoint_every" in job.options and "train.keep_checkpoints" not in job.options:
        if script.adapter:
            job.options["train.keep_checkpoints"] = 1000
        else:
            job.notes.append("Only the newest three checkpoints are kept, unless you set train.keep_checkpoints.")


def convert_schedule(settings: SettingGroup, key: str = "lr_scheduler") -> bool:
    """Sets the learning rate schedule, once its power and cycles are set. Returns whether it has a warm-up."""
    name = settings.get_text(key)
    if schedule := settings.look_up("schedule", name, SCHEDULES, key):
        is_flat = settings.job.options.get(FLAT_AT_ZERO.get(name.lower(), "")) == 0
        note = "with no power or no cycles, the rate never falls" * is_flat
        settings.set_option("train.schedule", "constant" if is_flat else schedule, key, note=note)
    return bool(schedule) and name.lower() != "constant"


def convert_dropout(settings: SettingGroup, *keys: str) -> None:
    """Sets a plain LoRA's dropout to the probability that any of the settings `keys` drops a value."""
    given = {key: rate for key in keys if (rate := settings.get(key, number))}
    if given and settings.job.options.get("method.kind") == "lora":
        dropout = round(1 - math.prod(1 - rate for rate in given.values()), 12)
        settings.set_option("method.dropout", dropout, *given, note="a rank is dropped for a whole step")


def convert_resolution(settings: SettingGroup, option: str) -> None:
    """Sets `option` to the side of the square, in multiples of 32, whose area is nearest the resolution's."""
    if sides := settings.get("resolution", size):
        side = max(1, round(math.sqrt(math.prod(sides)) / 32)) * 32
        settings.set_option(option, side, "resolution")
        if sides != (side, side):
            note = f"Tinct takes a square's side, in multiples of 32; {side} is nearest"
            settings.mark_unsupported("resolution", note)


def convert_repository(settings: SettingGroup, key: str, *switches: str) -> None:
    """Sets the Hub repository to push to. `switches` are the settings that turn pushing on."""
    repository = settings.get_text(key)
    if HUB_ID.fullmatch(repository):
        settings.set_option("output.push_to", repository, key, *switches, note="private, unless you set output.public")
    else:
        for name in (key, *switches):
            settings.mark_unsupported(name, "nothing is pushed until you set output.push_to to OWNER/NAME")


def accumulation(settings: SettingGroup) -> int:
    return settings.get("gradient_accumulation_steps", positive) or 1


def convert_interval(settings: SettingGroup, option: str, key: str) -> None:
    """Converts an interval in epochs to the steps that Tinct counts in."""
    if (epochs := settings.get(key, number) or 0) <= 0:
        return
    if steps := settings.job.epochs_to_steps(epochs):
        settings.set_option(option, steps, key)
    else:
        settings.mark(key, Status.AUTOMATIC, f"the pictures are not here to be counted, so {option} keeps its default")
