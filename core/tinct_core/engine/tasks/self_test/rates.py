"""Benchmarks the device for the self-test, so that the planner need not assume its speed.

The keys of the results are `DeviceSpec.rate` (peak FLOP/s) and the fields of `planner.devices.Rates`. `folder` is the
self-test's own, in which an earlier trial has left `plain_run`: a LoRA job on a tiny FLUX.1, with no fast path.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import FluxTransformer2DModel

from tinct_core.config.job import Hardware, Train
from tinct_core.doctor.trials import TrialResult, result_file
from tinct_core.engine.model.adapters.targets import weighted_layers
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.int8_arithmetic import int8_product
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.methods import make_trainable
from tinct_core.engine.model.offloading import Copier
from tinct_core.engine.model.quantization import CODECS
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.optim.optimizers import build_optimizer
from tinct_core.engine.parallel.single import SingleDevice
from tinct_core.engine.runtime.device import ComputeDevice, choose_device, current_device_spec
from tinct_core.engine.speed.compiling import CompiledBlocks
from tinct_core.engine.speed.kernels import fast_kernels
from tinct_core.engine.speed.layers import apply_fast_layers
from tinct_core.engine.tasks.demo_base import TEXT_WIDTH
from tinct_core.engine.tasks.self_test.paths import plain_run
from tinct_core.families.flux1.engine import T5_TOKENS
from tinct_core.models.profile_store import profile_of
from tinct_core.planner.execution_plan import ExecutionPlan
from tinct_core.planner.search import Planner
from tinct_core.planner.workload import Workload


class SmallFlux(NamedTuple):
    """A FLUX.1 with fewer blocks, and its input. The real one has 19 joint and 38 single blocks, of 24 heads."""

    joint_blocks: int
    single_blocks: int
    heads: int
    resolution: int
    text_tokens: int = T5_TOKENS


GPU_SIZE = SmallFlux(joint_blocks=2, single_blocks=1, heads=24, resolution=1024)
"""The real width. Two joint blocks, since the first one's input needs no gradient and so it compiles separately."""
CPU_SIZE = SmallFlux(joint_blocks=0, single_blocks=2, heads=24, resolution=256)
LAUNCHES_ONLY = SmallFlux(joint_blocks=3, single_blocks=6, heads=1, resolution=32, text_tokens=4)
"""So narrow that its kernels take no time, which leaves the host's cost of launching them."""
MATRIX_SIDE = {"cuda": 8192, "cpu": 3072}
COPIED_BYTES = 2**29
"""This is several times any GPU's cache."""
LAYER_BYTES = 2 * 3072 * 12288
"""The size of one of FLUX.1's feed-forward layers in bf16."""
UPDATED_WEIGHTS = 2**25
FEWEST_TIMINGS, LEAST_SECONDS = 3, 0.5


def measure_rates(folder: Path) -> TrialResult:
    """Measures the device's FLOP/s and its `Rates`, other than those of compiling."""
    device = _in_fastest_precision()
    torch_device, is_gpu = device.torch_device, device.torch_device.type == "cuda"
    side = MATRIX_SIDE[torch_device.type]
    matrix = torch.randn(side, side, device=torch_device, dtype=device.dtype)
    rates = {"rate": 2 * side**3 / _seconds(partial(torch.nn.functional.linear, matrix, matrix), device)}
    in_int8 = partial(int8_product, matrix, *CODECS["w8a8"].pack(matrix), None, False)
    rates["gain_of_int8"] = 2 * side**3 / _seconds(in_int8, device) / rates["rate"]
    del matrix, in_int8
    with fast_kernels(device):
        step = _Step(folder, LAUNCHES_ONLY, device)
        rates["host_seconds_a_layer"] = _seconds(step, device) / len(dict(weighted_layers(step.denoiser)))
        size = GPU_SIZE if is_gpu else CPU_SIZE
        step = _Step(folder, size, device)
        seconds, config = _seconds(step, device), step.denoiser.config
        del step
    run = plain_run(folder)
    workload = Workload.of(run.job, run.manifest)
    workload = replace(workload, denoiser=profile_of(workload.family, "transformer", config), pixels=size.resolution**2)
    # The utilisation: the step's FLOPs by the planner's count, over its measured time, over the peak FLOP/s.
    rates["share_of_rate"] = Planner(workload, current_device_spec(devices=1)).step_time.flops / seconds / rates["rate"]
    if is_gpu:  # A CPU's plans use none of these.
        on_gpu = torch.ones(COPIED_BYTES, dtype=torch.uint8, device=torch_device)
        rates["device_bytes_a_second"] = 2 * COPIED_BYTES / _seconds(on_gpu.clone, device)  # Read and written.
        layer = torch.ones(LAYER_BYTES, dtype=torch.uint8)  # Not pinned, as offloaded weights are not.
        copier = Copier(torch_device)
        rates["link_bytes_a_second"] = 4 * LAYER_BYTES / _seconds(lambda: copier.start([layer] * 4).result(), device)
        weights = torch.nn.Parameter(torch.ones(UPDATED_WEIGHTS))
        weights.grad = torch.ones_like(weights)
        optimizer = build_optimizer(Train(learning_rate=1e-4), {"weights": weights})
        rates["host_updates_a_second"] = UPDATED_WEIGHTS / _seconds(optimizer.step, device)
    return TrialResult(status="passed", detail=f"Measured in {device.precision}.", rates=rates)


def measure_compile_rates(folder: Path) -> TrialResult:
    """Measures how long compiling takes, and how much faster it makes a step."""
    trial = result_file(folder, "compile")
    if not trial.exists() or TrialResult.model_validate_json(trial.read_bytes()).status != "passed":
        return TrialResult(status="skipped", detail="Compiling did not pass.")
    device = _in_fastest_precision()
    with fast_kernels(device):
        step = _Step(folder, GPU_SIZE, device)
        plain = _seconds(step, device)
        CompiledBlocks(step.denoiser, folder / "cache")  # This compiles the blocks in place.
        first = _seconds_once(step, device)
        compiled = _seconds(step, device)
    rates = {"gain_of_compiling": plain / compiled, "seconds_to_compile": first}
    return TrialResult(status="passed", detail=f"Measured in {device.precision}.", rates=rates)


def _in_fastest_precision() -> ComputeDevice:
    return choose_device(Hardware(precision="bf16" if current_device_spec(devices=1).has_bf16 else "auto"))


class _Step:
    """A LoRA's training step on one picture, with the engine's own layers and optimizer."""

    def __init__(self, folder: Path, size: SmallFlux, device: ComputeDevice) -> None:
        run, torch_device = plain_run(folder), device.torch_device
        family = ModelFiles.fetch(run.manifest.base, run.job.model).load({"transformer": torch.float32})
        with torch.device("meta"):
            self.denoiser = FluxTransformer2DModel.from_config(
                family.pipeline.transformer.config,
                num_layers=size.joint_blocks,
                num_single_layers=size.single_blocks,
                num_attention_heads=size.heads,
            )
        # The random weights are made on the device, since the host would take longer than all the timings do.
        weights = {
            name: torch.randn(weight.shape, device=torch_device, dtype=device.dtype).mul_(0.02)
            for name, weight in self.denoiser.state_dict().items()
        }
        self.denoiser.load_state_dict(weights, assign=True)
        family.pipeline.transformer = self.denoiser.requires_grad_(False)
        make_trainable(family, run, ["transformer"])
        training_module = TrainingModule(family, ["transformer"], fully_trained=(), device=device)
        plan = ExecutionPlan(precision=device.precision, strategy="single", offload=False, micro_batch=1)
        apply_fast_layers(training_module, plan)
        self._strategy = SingleDevice(training_module, run.job, checkpoint=None)

        latents = torch.randn(1, family.latent_channels, size.resolution // 8, size.resolution // 8)
        text = {
            "prompt_embeds": torch.randn(1, size.text_tokens, TEXT_WIDTH),
            "pooled_prompt_embeds": torch.randn(1, TEXT_WIDTH),
        }
        self._batch = Batch(
            latents=latents,
            timesteps=torch.tensor([500.0]),
            targets=torch.randn_like(latents),
            masks=torch.ones_like(latents),
            huber_thresholds=None,
            weights=torch.ones(1),
            captions=[""],
            conditioning=text,
        ).map(device.pinned)

    def __call__(self) -> None:
        self._strategy.backward(self._batch, scale=1.0, last=True)  # Forward and backward, with no loss scaling.
        self._strategy.step({"transformer": 1e-4}, scale=1.0)


def _seconds(work: Callable[[], object], device: ComputeDevice) -> float:
    """Returns the median time of the work, after a first run that sets up kernels and memory."""
    work()
    timings: list[float] = []
    while len(timings) < FEWEST_TIMINGS or sum(timings) < LEAST_SECONDS:
        timings.append(_seconds_once(work, device))
    return statistics.median(timings)


def _seconds_once(work: Callable[[], object], device: ComputeDevice) -> float:
    wait = torch.cuda.synchronize if device.torch_device.type == "cuda" else torch.cpu.synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started
