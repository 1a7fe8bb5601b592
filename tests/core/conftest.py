import pytest

from tests.support import small_job
from tinct_core.access import Access
from tinct_core.errors import Refusal
from tinct_core.jobfile import parse_job
from tinct_core.plan import make_plan


@pytest.fixture
def plan(bases, photos, settings):
    def plan(family="sd15", **changes):
        return make_plan(parse_job(small_job(bases(family), photos, **changes)), Access(settings, submitted=False))

    return plan


@pytest.fixture
def captions(plan, photos):
    """The caption of each file of one source."""

    def captions(path=photos, **options):
        return {each.file: each.caption for each in plan(data=[{"path": str(path), **options}]).manifest.pictures}

    return captions


@pytest.fixture
def refused(plan):
    """The messages, by field, with which a job is refused."""

    def refused(family="sd15", **changes):
        with pytest.raises(Refusal) as refusal:
            plan(family, **changes)
        return dict(refusal.value.problems)

    return refused
