"""Converts the launcher's options, and the scripts' own options for precision and DeepSpeed."""

from tinct_core.config.optimizers import OPTIMIZERS
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.readers import choice, count, positive, switch
from tinct_core.importers.common.rules import (
    Automatic,
    MapsTo,
    ReadByCode,
    Rules,
    Unsupported,
    maps_if_set,
)
from tinct_core.system.errors import Refusal

PRECISIONS = {"no": "fp32", "float": "fp32", "fp32": "fp32", "fp16": "fp16", "bf16": "bf16"}
STRATEGIES = {"0": "ddp", "1": "zero1", "2": "zero2", "3": "zero3"}
SPEED = Automatic("speed and memory are Tinct's to manage")
UNREAD = "that file is not read; set [hardware] by it, and multiply train.batch_size by the number of devices"

# Either the launcher or the script may be given these.
SHARED = Rules(
    {
        "mixed_precision": MapsTo("hardware.precision", choice(PRECISIONS)),
        "gradient_checkpointing": maps_if_set("hardware.gradient_checkpointing", switch),
        "deepspeed use_deepspeed zero_stage offload_optimizer_device": ReadByCode(),
        """offload_param_device offload_optimizer_nvme_path offload_param_nvme_path zero3_init_flag
        zero3_save_16bit_model dynamo_backend local_rank""": SPEED,
    }
)
LAUNCHER = Rules(
    {
        **SHARED,
        "num_processes nproc_per_node num_gpus num_machines nnodes num_nodes multi_gpu use_fsdp": ReadByCode(),
        "num_cpu_threads_per_process dynamo_mode dynamo_use_fullgraph dynamo_use_dynamic": SPEED,
        "gpu_ids cpu": Automatic("choose devices with CUDA_VISIBLE_DEVICES"),
        """machine_rank node_rank main_process_ip main_process_port master_addr master_port rdzv_backend rdzv_endpoint
        rdzv_id rdzv_conf same_network standalone max_restarts monitor_interval quiet debug""": Automatic(
            "Tinct starts its own processes; see `tinct train --help` for several machines"
        ),
        "config_file deepspeed_config_file": Unsupported(UNREAD),
    }
)


def convert_hardware(launcher: SettingGroup, settings: SettingGroup) -> None:
    """Converts the precision and the parallel strategy.

    The optimizer must have been set, since not all can be sharded.
    """
    both = SettingGroup(settings.job, launcher)
    both.given = {key: setting for key, setting in settings.given.items() if key in SHARED}
    both.apply_rules(SHARED)

    wanted = [key for key in ("deepspeed", "use_deepspeed", "use_fsdp") if both.is_on(key)]
    optimizer = settings.job.options.get("train.optimizer", "adamw")
    if wanted and not OPTIMIZERS[optimizer].shards:
        for key in (*wanted, "zero_stage", "offload_optimizer_device"):
            both.mark_unsupported(key, f"Tinct does not shard {optimizer}; use adamw if the job needs that")
    elif wanted == ["use_fsdp"]:
        both.set_option("hardware.strategy", "fsdp", *wanted)
    elif wanted:
        strategy = both.get("zero_stage", choice(STRATEGIES)) or "zero2"
        both.set_option("hardware.strategy", strategy, *wanted, "zero_stage")
        if strategy != "ddp" and both.get_text("offload_optimizer_device") in ("cpu", "nvme"):
            both.set_option("hardware.offload", True, "offload_optimizer_device")


def convert_devices(launcher: SettingGroup) -> int:
    """Converts the numbers of devices and machines. Returns the number of processes on all machines together."""
    machine_keys, device_keys = ("num_machines", "nnodes", "num_nodes"), ("nproc_per_node", "num_gpus")
    machines = max(launcher.get(key, count) or 1 for key in machine_keys)
    devices = max(launcher.get(key, positive) or 0 for key in device_keys)
    several = launcher.is_on("multi_gpu")
    if total := launcher.get("num_processes", count):
        if total % machines:
            raise Refusal.of("num_processes", f"counts all machines' processes, so it must be a multiple of {machines}")
        devices, device_keys = total // machines, ("num_processes", "multi_gpu" if several else "")
    elif several and (ids := launcher.get_text("gpu_ids") or "all") != "all":
        devices, device_keys = len(ids.split(",")), ("gpu_ids", "multi_gpu")
    elif several:
        launcher.mark_unsupported("multi_gpu", "the number of GPUs is not given; add --num_processes and import again")
    if devices:
        launcher.set_option("hardware.devices", devices, *device_keys)
    if machines > 1:
        launcher.set_option("hardware.machines", machines, *machine_keys)
    return (devices or 1) * machines
