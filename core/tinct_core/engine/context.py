"""What every stage of one rank works with."""

from dataclasses import dataclass
from pathlib import Path

from tinct_core.engine.hardware import Device
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.outcome import Retreat
from tinct_core.engine.parallel.peers import Peers
from tinct_core.engine.progress import Reporter
from tinct_core.runs import Run


@dataclass(frozen=True)
class Context:
    run: Run
    cache: Path
    model: ModelFiles
    device: Device
    peers: Peers
    reporter: Reporter
    retreat: Retreat
