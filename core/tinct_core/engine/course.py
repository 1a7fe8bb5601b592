"""The setup with which a rank trains, and what it falls back on."""

import math

from tinct_core.engine.outcome import Retreat
from tinct_core.planning.cards import Card
from tinct_core.planning.planner import Option, Planner
from tinct_core.planning.setup import Setup
from tinct_core.planning.workload import Workload
from tinct_core.runs import Run


class Course:
    """It follows from the card and the retreat alone, so all ranks that are given the same take the same."""

    def __init__(self, run: Run, card: Card, retreat: Retreat) -> None:
        self.planner = Planner(Workload.of(run.job, run.manifest), card)
        self.take(retreat)

    def take(self, retreat: Retreat) -> None:
        self.retreat, self.option = retreat, self.option_after(retreat)

    @property
    def setup(self) -> Setup:
        return self.option.setup

    def option_after(self, retreat: Retreat) -> Option:
        return self.planner.choose(retreat.memory_limit or math.inf, without=retreat.without)

    def with_less_memory(self) -> Retreat | None:
        limit = self.planner.limit_after(self.option)
        return None if limit is None else self.retreat.model_copy(update={"memory_limit": limit})

    def without(self, feature: str) -> Retreat:
        return self.retreat.model_copy(update={"without": [*self.retreat.without, feature]})
