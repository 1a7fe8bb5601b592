import re

import httpx2
import pytest


@pytest.fixture
def stranger(server):
    with httpx2.Client(base_url=server.url) as client:
        yield client


def test_nothing_but_health_and_sign_in_is_open(server, stranger):
    documented = server.api.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"\{\w+\}", "x", path)) for path, methods in documented.items() for method in methods]
    routes += [("get", path) for path in ("/", "/docs", "/openapi.json", "/config", "/theme.css", "/healthz/../config")]
    routes += [("post", f"/gradio_api/{path}") for path in ("upload", "queue/join", "run/predict")]
    assert len(routes) > 20
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}, {"Accept": "text/html"}):
        open_routes = [
            path for method, path in routes if stranger.request(method, path, headers=headers).status_code != 401
        ]
        assert open_routes == ["/healthz"]
    assert stranger.get("/login").status_code == 200


def test_the_link_and_the_form_sign_in_with_a_cookie_that_is_not_the_token(server, stranger):
    assert stranger.get("/login?token=é").status_code == stranger.post("/login", data={"token": "x"}).status_code == 401
    assert not stranger.cookies
    for response in (stranger.get(server.link), stranger.post("/login", data={"token": server.token})):
        cookie = response.headers["set-cookie"]
        assert (response.status_code, response.headers["location"]) == (303, "/")
        assert ("HttpOnly" in cookie, "SameSite=lax" in cookie, server.token in cookie) == (True, True, False)
    assert stranger.get("/api/v1/jobs", headers={"Origin": server.url}).status_code == 200


@pytest.mark.parametrize("origin", ["http://127.0.0.1:1", "http://elsewhere.invalid", "null"])
def test_another_sites_page_cannot_use_the_cookie(server, stranger, origin):
    stranger.get(server.link)
    assert stranger.post("/api/v1/jobs/x/cancel", headers={"Origin": origin}).status_code == 401
    assert stranger.get("/config", headers={"Origin": origin}).status_code == 401


def test_gradios_file_routes_are_closed_even_with_the_token(server):
    [path] = server.api.post("/gradio_api/upload", files={"files": ("a.html", b"<script>")}).json()
    assert path.startswith(str(server.home))
    assert server.api.get(f"/gradio_api/file={path}").status_code == 404
