"""Fuzzes the REST API with Schemathesis, from the app's own OpenAPI document."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.service import upload
from tests.support import small_job


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("examples", [6, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_no_request_gets_a_5xx(app, api, queue, bases, photos, examples):
    """Half of the requests name a job or a data set that exists, so that they get past the 404."""
    schema, statuses = schemathesis.openapi.from_dict(app.openapi()), set()
    operations = [operation.ok() for operation in schema.get_all_operations()]
    assert len(operations) > 30

    def new_subject(path):
        if "/datasets" in path:
            return upload(api, photos).removeprefix("dataset:")
        job = api.post("/api/v1/jobs", json=small_job(bases("sd15"), photos)).json()["id"]
        if path.endswith(("/events", "/extend", "/resume")):
            queue.stop(job, "cancel")
        return job

    for operation in operations:
        real = "{id}" in operation.path and new_subject(operation.path)
        modes = hypothesis.strategies.one_of(*map(operation.as_strategy, schemathesis.GenerationMode))

        @hypothesis.settings(
            max_examples=examples,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(modes, hypothesis.strategies.booleans())
        def send(case, invented):
            if not invented and "id" in (case.path_parameters or {}):
                case.path_parameters["id"] = real  # noqa: B023
            response = case.call(app=app, base_url="http://localhost", headers={"Authorization": "Bearer a-token"})
            statuses.add(response.status_code)
            case.validate_response(response, checks=[not_a_server_error])

        send()
    assert statuses >= {200, 404, 422}
    assert 401 not in statuses
