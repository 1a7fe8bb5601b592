"""Runs the self-test's trials in order, and writes each one's result. Arguments: FOLDER TRIAL..."""

import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from tinct_core.doctor.trials import PLAIN, TrialResult, result_file
from tinct_core.engine.runtime.device import release_memory
from tinct_core.engine.runtime.out_of_memory import is_out_of_host_memory, is_out_of_memory
from tinct_core.engine.tasks.self_test import adapters, full_fine_tune, paths, rates
from tinct_core.system.errors import Failure, Refusal
from tinct_core.system.files import write_text

OWN_TRIALS: dict[str, Callable[[Path], TrialResult]] = {
    PLAIN: paths.try_plain,
    "bf16_weights": full_fine_tune.try_bf16_weights,
    "fused_backward": full_fine_tune.try_fused_backward,
    "fused_adapters": lambda folder: adapters.try_fused_adapters(),
    "rates": rates.measure_rates,
    "compile_rates": rates.measure_compile_rates,
}
"""The trials that are not a LoRA run through one fast path."""
FRAMES_SHOWN = 3


def run_trial(trial: str, folder: Path) -> TrialResult:
    try:
        return OWN_TRIALS[trial](folder) if trial in OWN_TRIALS else paths.try_path(trial, folder)
    except Exception as error:
        if trial != PLAIN and (is_out_of_memory(error) or is_out_of_host_memory(error)):
            return TrialResult(status="skipped", detail="There was too little free memory for it.")
        return TrialResult(status="failed", detail=_cause(error))


def _cause(error: BaseException) -> str:
    """Describes an error in one line, with the innermost frames of an unexpected one."""
    if isinstance(error, Failure | Refusal) and not error.__cause__:
        return str(error)
    error = error.__cause__ or error
    frames = traceback.extract_tb(error.__traceback__)[::-1][:FRAMES_SHOWN]
    where = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 500)} (at {where})"


def main(folder: Path, trials: Sequence[str]) -> None:
    for trial in trials:
        result = run_trial(trial, folder)
        write_text(result_file(folder, trial), result.model_dump_json())
        if result.status == "failed":
            return  # CUDA's state may be spoilt, and the next trial would be blamed.
        release_memory()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
    os._exit(0)
