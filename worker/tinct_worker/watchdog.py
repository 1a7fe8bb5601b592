"""Noticing an engine that lives but gets nowhere, as when a rank hangs in a collective or in the driver."""

from tinct_core.runs import Progress, Run
from tinct_core.settings import Settings

OTHER_STAGES = 6
"""Loading and verifying a large model show no progress for minutes, so they get this many times as long."""


class Watchdog:
    def __init__(self, run: Run, settings: Settings, earlier_stalls: int) -> None:
        # Doubled each time, so that a job whose steps really are that slow gets through in the end.
        self._run, self._limit = run, settings.stall_seconds * 2**earlier_stalls
        self._signs: list[int] = []
        self._silence = 0.0

    def stalled(self, seconds: float) -> str | None:
        """Told how long it is since it was last asked. Gives the cause, once the engine has been still for too long."""
        run = self._run
        progress = run.record_file(Progress).stat().st_mtime_ns
        signs = [progress, run.metrics_file.stat().st_size if run.metrics_file.exists() else 0]
        self._silence, self._signs = self._silence + seconds if signs == self._signs else 0, signs
        if self._silence < self._limit:
            return None
        stage = run.read(Progress).stage
        if stage == "downloading" or (stage != "training" and self._silence < OTHER_STAGES * self._limit):
            return None  # A download has time limits of its own.
        return f"The engine made no progress for {self._silence:.0f} s while {stage}: a rank or a device hangs."
