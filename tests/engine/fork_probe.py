"""Prints what a fork of the warm engine finds: its libraries, threads and GPUs, and how a rank of its own fares."""

import json
import sys

imported = [name for name in ("diffusers", "bitsandbytes") if name in sys.modules]


def compute():
    import torch

    from tinct_core.system.gpus import read_gpu

    assert torch.ones(2**20, device="cuda" if torch.cuda.is_available() else "cpu").sum() == 2**20
    if torch.cuda.is_available():  # The imports have used NVML before the fork, and the planner needs it after.
        assert read_gpu(f"GPU-{torch.cuda.get_device_properties(0).uuid}").memory_used


if __name__ == "__main__":
    import torch

    from tinct_core.engine.runtime.forking import device_spec_from_a_fork
    from tinct_core.engine.tasks.launcher import rank_processes

    torch.ones(2**20).sum()  # It starts OpenMP's threads.
    is_gpu, processes = device_spec_from_a_fork(1).is_gpu, rank_processes()
    (rank := processes.Process(target=compute)).start()
    rank.join(30)
    compute()
    methods = processes.get_start_method(), rank_processes().get_start_method()
    print(json.dumps([imported, torch.get_num_threads(), is_gpu, rank.exitcode, *methods]))
    sys.exit(7)
