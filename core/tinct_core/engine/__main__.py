"""`python -m tinct_core.engine RUN`, as started by a worker that holds the run's lock."""

import sys
from pathlib import Path

from tinct_core.engine.stages import execute
from tinct_core.errors import Failure, Lost, Refusal, Stopped
from tinct_core.runs import Run
from tinct_core.settings import Settings

if __name__ == "__main__":
    try:
        execute(Run(Path(sys.argv[1])), Settings.from_environment())
    except (Failure, Refusal, Stopped) as error:
        sys.exit(Lost.EXIT_STATUS if isinstance(error, Lost) else 1)  # The cause is in the log and the report.
