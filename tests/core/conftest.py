import pytest

from tests.support import small_job
from tinct_core.errors import Refusal
from tinct_core.jobfile import parse_job
from tinct_core.plan import Access, make_plan


@pytest.fixture
def plan(bases, photos, settings):
    def plan(family="sd15", **changes):
        return make_plan(parse_job(small_job(bases(family), photos, **changes)), Access(settings, submitted=False))

    return plan


@pytest.fixture
def refused(plan):
    """The messages, by field, with which a job is refused."""

    def refused(family="sd15", **changes):
        with pytest.raises(Refusal) as refusal:
            plan(family, **changes)
        return dict(refusal.value.problems)

    return refused
