"""The importer for diffusers' DreamBooth and text-to-image scripts, and for ShivamShrirao's fork of the first.

A *setting* is an argument of the script, and an *option* is a key of Tinct's job. Reading a setting falls back on
the script's default. `set_option(option, value, *settings)` and `copy(option, setting, parser)` fill in the job, and
note for the report which settings went into it. Settings that map one to one are in the tables that `apply_rules`
takes (see rules.py); this file converts those that need code.
"""

import math
import re
from typing import Any

from tinct_core.importers.common import training
from tinct_core.importers.common.builder import Status
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.importer import Command, Importer, Script
from tinct_core.importers.common.matching import use_chosen_pictures
from tinct_core.importers.common.readers import above_zero, count, location, number, positive, text
from tinct_core.importers.diffusers_examples.rules import CONCEPT, DATA, JOB, RULES
from tinct_core.importers.diffusers_examples.scripts import SCRIPTS
from tinct_core.system.errors import Refusal

BETAS = {"adam_beta1": 0.9, "adam_beta2": 0.999}
# No script makes previews unless asked, has buckets, or reads past CLIP's 75 tokens. All save fp32.
IMPLIED = {"samples.prompts": [], "train.buckets": False, "model.caption_tokens": 75, "output.dtype": "fp32"}
OUTSIDE_BLOCKS = re.compile("embed|(img|txt)_in|time_|projector|final_layer|norm_out")


class DiffusersImporter(Importer):
    """Converts commands only, since these scripts have no settings files."""

    order = 20  # Importers with a lower number are asked first.
    scripts = SCRIPTS
    rules = RULES
    # The arguments that take several values.
    list_options = ("validation_prompts", "validation_images", "text_encoder_out_layers")

    def convert_command(self, command: Command) -> None:
        script = SCRIPTS[command.script]
        processes = training.start_conversion(command, script)
        settings = command.settings
        settings.job.options |= IMPLIED
        settings.apply_rules(JOB)
        training.convert_resolution(settings, "train.resolution")
        _convert_data(settings, dreambooth=("num_class_images" in script.defaults))
        use_chosen_pictures(settings.job)
        _convert_method(settings, script)
        batch = (settings.get("train_batch_size", positive) or 1) * training.accumulation(settings) * processes
        settings.set_option("train.batch_size", batch, "train_batch_size", "gradient_accumulation_steps")
        _convert_optimizer(settings, script, batch)
        _convert_length(settings, batch)
        if settings.job.options["samples.prompts"]:
            training.convert_interval(settings, "samples.every", "validation_epochs")
        if settings.is_on("push_to_hub"):
            training.convert_repository(settings, "hub_model_id", "push_to_hub")
        training.finish_conversion(command, script, RULES)


IMPORTER = DiffusersImporter()


def _convert_data(settings: SettingGroup, *, dreambooth: bool) -> None:
    if settings.find("dataset_name"):
        settings.discard(["train_data_dir"])
    for index, concept in enumerate(_concepts(settings)):
        prefix = f"data[{index}]."
        settings.job.options[prefix + "repeats"] = 1  # Or Tinct would read repeats from the folder's name.
        settings.job.options[prefix + "upscale"] = True  # They scale every picture to the resolution.
        concept.apply_rules(DATA, prefix)
        settings.set_option(prefix + "crop", "center" if settings.is_on("center_crop") else "random", "center_crop")
        if dreambooth and prefix + "prompt" in settings.job.options:
            own_captions = bool(settings.find("caption_column") or settings.is_on("read_prompts_from_txts"))
            settings.set_option(prefix + "own_captions", own_captions, "read_prompts_from_txts")
        if settings.is_on("with_prior_preservation"):
            _convert_prior(concept)
        if concept is not settings:  # It came from concepts_list, whose other keys must be reported too.
            concept.classify_remaining(CONCEPT)


def _concepts(settings: SettingGroup) -> list[SettingGroup]:
    """Returns the settings of each concept in the fork's `concepts_list`, or else the command's as the only one."""
    if not (path := settings.get("concepts_list", location)):
        return [settings]
    settings.discard(CONCEPT.keys() - {"num_class_images"})
    if (listed := settings.follow("concepts_list", path, "JSON")) is None:
        settings.discard(
            ["with_prior_preservation"], Status.UNSUPPORTED, "its prompt is in concepts_list, which was not read"
        )
        return [settings]
    if not isinstance(listed, list) or not listed or not all(isinstance(concept, dict) for concept in listed):
        raise Refusal.of(path, "must be a list of concepts, each with an instance_data_dir and an instance_prompt")
    return [settings.child(f"concepts[{index}]", values) for index, values in enumerate(listed)]


def _convert_prior(settings: SettingGroup) -> None:
    """Converts one concept's prior preservation."""
    if settings.get("prior_loss_weight", number) == 0:
        return
    if not (prompt := settings.get_text("class_prompt")):
        raise Refusal.of("class_prompt", "is needed with with_prior_preservation; add it")
    if settings.job.options.get("prior.prompt", prompt) != prompt:  # An earlier concept has another class.
        for key in ("class_prompt", "class_data_dir"):
            settings.mark_unsupported(key, "a job has one class, and the first was taken")
        return
    settings.set_option("prior.prompt", prompt, "class_prompt", "with_prior_preservation")
    settings.copy("prior.images", "num_class_images", positive)
    settings.copy("prior.weight", "prior_loss_weight", number)
    # The scripts make this folder and generate pictures into it, while Tinct only reads one that has pictures.
    path, sources = settings.get("class_data_dir", location), settings.job.sources
    if path and (sources.chosen.has_class_pictures(path) or sources.count_examples(path, repeats=1)):
        settings.set_option("prior.path", path, "class_data_dir", note="all its pictures are used")
    elif path:
        settings.mark("class_data_dir", Status.AUTOMATIC, "Tinct draws class pictures into its own cache")
        settings.job.notes.append("No pictures were found in class_data_dir. If you have some, set prior.path.")


def _convert_method(settings: SettingGroup, script: Script) -> None:
    if not script.adapter:
        settings.job.options["method.kind"] = "full"
        return
    settings.set_option("method.kind", "dora" if settings.is_on("use_dora") else "lora", "use_dora")
    settings.copy("method.rank", "rank", positive)
    alpha = "lora_alpha" if settings.get("lora_alpha", above_zero) else "rank"
    settings.copy("method.alpha", alpha, number)
    training.convert_dropout(settings, "lora_dropout")
    if not (layers := settings.get("lora_layers", _names)):
        settings.job.options["method.targets"] = "attention"
        return
    # peft takes a layer whose name ends in one of these.
    pattern = rf"\.({'|'.join(map(re.escape, layers))})$"
    if blocks := settings.get("lora_blocks", _names):
        pattern = rf"\.transformer_blocks\.({'|'.join(blocks)}){pattern}"
    if settings.job.options.get("method.text_encoder"):
        pattern += "|self_attn"  # CLIP's attention layers.
    settings.set_option("method.targets", pattern, "lora_layers", "lora_blocks")
    if outside := list(filter(OUTSIDE_BLOCKS.search, layers)):
        note = f"Tinct adapts only layers inside the blocks, and so not {', '.join(outside)}"
        settings.report_unsupported("lora_layers", note, "The script's layers")


def _names(value: Any) -> list[str]:
    """Reads a list of layer names or block numbers."""
    names = text(value).replace(",", " ").split()
    if not all(re.fullmatch(r"[\w.]+", name) for name in names):
        raise ValueError("must be names or numbers, with commas between them")
    return names


def _convert_optimizer(settings: SettingGroup, script: Script, batch: int) -> None:
    # The scripts treat any optimizer's name but Prodigy's as AdamW.
    if prodigy := settings.get_text("optimizer").lower() == "prodigy":
        settings.set_option("train.optimizer", "prodigy", "optimizer")
    elif settings.is_on("use_8bit_adam"):
        settings.set_option("train.optimizer", "adamw8bit", "use_8bit_adam")
    else:
        settings.set_option("train.optimizer", "adamw", "optimizer")
    if any(map(settings.find, BETAS)):
        settings.defaults |= BETAS
        settings.set_option("train.optimizer_args.betas", [settings.get(key, number) for key in BETAS], *BETAS)
    lr = (settings.get("learning_rate", number) or 0) * (batch if settings.is_on("scale_lr") else 1)
    # Twelve digits drop the floating-point noise of that product.
    settings.set_option("train.learning_rate", float(f"{lr:.12g}"), "learning_rate", "scale_lr")
    if settings.job.options.get("method.text_encoder"):
        for key in script.encoder_lrs:  # --scale_lr does not scale it, and under Prodigy it is ignored.
            if not prodigy and (encoder_lr := settings.get(key, number)):
                settings.set_option("train.text_encoder_learning_rate", encoder_lr, key)
        key = "adam_weight_decay_text_encoder"
        if settings.get(key, number) not in (None, settings.job.options.get("train.weight_decay")):
            settings.report_unsupported(key, "one weight decay serves all parts")
        if script.family == "sd3" and not script.adapter:
            settings.report_unsupported("train_text_encoder", "the two CLIPs are trained, and T5 is not")
    if training.convert_schedule(settings):  # It has a warm-up.
        settings.copy("train.warmup_steps", "lr_warmup_steps", count)


def _convert_length(settings: SettingGroup, batch: int) -> None:
    if steps := settings.get("max_train_steps", positive):
        settings.set_option("train.steps", steps, "max_train_steps")
        return
    epochs = settings.get("num_train_epochs", positive) or 1
    if class_pictures := settings.job.options.get("prior.images"):
        steps = epochs * math.ceil(max(class_pictures, settings.job.examples_per_epoch() or 0) / batch)
        note = "the script's epoch covers the class pictures, or the subject's pictures if those are more"
        settings.set_option("train.steps", steps, "num_train_epochs", note=note)
    elif per_epoch := settings.job.epochs_to_steps(epochs=1):  # None if the pictures cannot be counted here.
        # The scripts end each epoch with a short batch, where Tinct fills the batch from the next epoch.
        settings.set_option("train.steps", epochs * per_epoch, "num_train_epochs")
    else:
        settings.set_option("train.epochs", epochs, "num_train_epochs")
