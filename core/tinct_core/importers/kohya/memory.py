"""Converts the ways in which sd-scripts saves VRAM in a full fine-tune: 16-bit weights, and a fused backward pass."""

from tinct_core.config.optimizers import OPTIMIZERS
from tinct_core.importers.common.builder import Status
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.readers import count

HALF_WEIGHTS = ("full_bf16", "full_fp16")
FUSED = ("fused_backward_pass", "blockwise_fused_optimizers")


def convert_memory_savings(settings: SettingGroup, processes: int) -> None:
    """Converts those that the job allows, and says why of the others. The optimizer and the strategy must be set."""
    options = settings.job.options
    half = [key for key in HALF_WEIGHTS if settings.is_on(key)]
    fused = [key for key in FUSED if settings.is_on(key)]
    fused += ["fused_optimizer_groups"] * bool(settings.get("fused_optimizer_groups", count))

    if options["method.kind"] != "full":  # The scripts for adapters do not fuse.
        _leave(settings, half, 'an adapter is small, and faster in fp32; train.weights = "bf16" would halve it')
    elif not OPTIMIZERS[options.get("train.optimizer", "adamw")].per_tensor:
        _leave(settings, [*half, *fused], "this optimizer needs fp32 weights, and all gradients at once")
    elif options.get("hardware.strategy", "ddp") != "ddp":
        _leave(settings, [*half, *fused], "ZeRO and FSDP shard fp32 weights and their gradients instead")
    else:
        if half:
            settings.set_option("train.weights", "bf16", *half, note="with stochastic rounding")
        if processes > 1 or "hardware.strategy" in options:
            _leave(settings, fused, "several devices sum their gradients first, so the step is not fused")
        elif fused:
            clips = options.get("train.max_grad_norm") != 0
            note = "the gradient is clipped as a whole, so each step runs twice unless train.max_grad_norm is 0" * clips
            settings.set_option("hardware.fused_backward", True, *fused, note=note)


def _leave(settings: SettingGroup, keys: list[str], why: str) -> None:
    for key in keys:
        settings.mark(key, Status.AUTOMATIC, why)
