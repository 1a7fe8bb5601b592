"""Builds the strategy that an execution plan names."""

from tinct_core.config.job import Job
from tinct_core.config.optimizers import has_update_kernel
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.optim.compiled_adamw import CompiledAdamW
from tinct_core.engine.parallel.ddp import DataParallel
from tinct_core.engine.parallel.fsdp import FullySharded
from tinct_core.engine.parallel.fused_backward import FusedBackward
from tinct_core.engine.parallel.single import SingleDevice
from tinct_core.engine.parallel.strategy import Strategy
from tinct_core.engine.runtime.peers import Peers
from tinct_core.planner.execution_plan import ExecutionPlan


def wrap(
    training_module: TrainingModule, job: Job, plan: ExecutionPlan, peers: Peers, checkpoint: Checkpoint | None
) -> Strategy:
    """Moves the module to its device, wraps it, and builds its optimizer with the checkpoint's state."""
    name = plan.strategy
    if name != "single":
        peers.init_process_group(training_module.device.torch_device)
    if name.startswith("zero"):
        # This is imported only when needed, since DeepSpeed takes seconds to load and patches torch.
        from tinct_core.engine.parallel.zero import Zero

        return Zero(training_module, job, plan, checkpoint)
    single = FusedBackward if plan.fused_backward else SingleDevice
    strategy = {"single": single, "ddp": DataParallel, "fsdp": FullySharded}[name](training_module, job, checkpoint)
    if plan.compile and has_update_kernel(job):
        strategy.updates.compiled = CompiledAdamW(strategy.optimizer)
    return strategy
