"""Tests authentication, and the limits that apply even after signing in."""

import hmac
import http.server
import re
import threading
import time
from dataclasses import replace

import httpx2
import pytest
from fastapi.routing import iter_route_contexts
from starlette.responses import Response
from starlette.routing import Mount
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from tinct_web import sessions
from tinct_web.app import create_app
from tinct_web.auth import RequireToken

JOBS = "/api/v1/jobs"


@pytest.fixture
def anonymous(app):
    return TestClient(app, follow_redirects=False)


@pytest.fixture
def browser(anonymous):
    assert anonymous.get("/login?token=a-token").status_code == 303
    return anonymous


def routes_of(app, prefix=""):
    """Yields each method and path of the app and the apps mounted in it. A websocket has the method None."""
    for route in iter_route_contexts(app.routes):
        path = prefix + re.sub(r"\{[^}]+\}", "x", route.path)
        if isinstance(route.original_route, Mount):
            yield "GET", f"{path}/x"
            yield from routes_of(route.app, path) if hasattr(route.app, "routes") else ()
        else:
            yield from ((method, path) for method in route.methods or [None])


def test_every_route_of_the_live_app_is_closed_but_health_and_sign_in(queue, anonymous, server):
    routes = {
        *routes_of(create_app(queue.settings, "a-token")),
        ("GET", "/login"),
        ("GET", "/healthz/../config"),
        ("OPTIONS", JOBS),
    }
    assert {
        ("POST", "/gradio_api/upload"),
        ("GET", "/job"),
        ("GET", "/docs"),
        ("GET", "/metrics"),
        ("DELETE", f"{JOBS}/x"),
    } < routes
    assert len(routes) > 100
    with httpx2.Client(base_url=server.url) as client:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}, {"Accept": "text/html"}):
            answers = [(path, client.request(method or "GET", path, headers=headers)) for method, path in routes]
            assert {path for path, response in answers if response.status_code != 401} == {"/healthz", "/login"}
    for path in ["/", "/healthz", *(path for method, path in routes if method is None)]:
        with pytest.raises(WebSocketDisconnect) as refusal, anonymous.websocket_connect(path):
            pass
        assert refusal.value.code == 1008


def test_the_link_and_the_form_sign_in_with_a_cookie_that_is_not_the_token(anonymous):
    assert (
        anonymous.get("/login?token=é").status_code == anonymous.post("/login", data={"token": "x"}).status_code == 401
    )
    assert not anonymous.cookies
    for response in (anonymous.get("/login?token=a-token"), anonymous.post("/login", data={"token": "a-token"})):
        cookie = response.headers["set-cookie"]
        assert (response.status_code, response.headers["location"]) == (303, "/")
        assert ("HttpOnly" in cookie, "SameSite=lax" in cookie, "a-token" in cookie) == (True, True, False)
    assert anonymous.get(JOBS, headers={"Origin": "http://testserver"}).status_code == 200


def test_signing_in_leads_to_the_page_that_was_asked_for_and_never_elsewhere(anonymous):
    assert 'value="/job?id=1&amp;a=2"' in anonymous.get("/job?id=1&a=2", headers={"Accept": "text/html"}).text
    local = "/dataset?id=1&find=a*~b&folder=x/(y)"
    for wanted in (local, "//elsewhere.invalid", "/\\elsewhere.invalid", "https://elsewhere.invalid", '/"><b>'):
        response = anonymous.post("/login", data={"token": "a-token", "next": wanted})
        assert response.headers["location"] == (wanted if wanted == local else "/")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://testserver:1"},
        {"Origin": "null"},
        {"Host": "elsewhere.invalid"},
        {"Host": "elsewhere.invalid", "Origin": "http://elsewhere.invalid"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"},
    ],
    ids=str,
)
def test_the_cookie_is_no_good_from_another_page_or_under_another_host(browser, headers):
    headers = headers | {"Cookie": "; ".join(f"{name}={value}" for name, value in browser.cookies.items())}
    assert browser.post(f"{JOBS}/x/cancel", headers=headers).status_code == 401
    assert browser.get(JOBS, headers=headers).status_code == 401
    assert browser.get(JOBS, headers={"Cookie": headers["Cookie"]}).status_code == 200


def test_the_cookie_expires_whatever_the_browser_does(browser, monkeypatch):
    later = time.time() + sessions.COOKIE_SECONDS + 1
    monkeypatch.setattr(sessions, "time", type("Clock", (), {"time": lambda: later}))
    [(name, value)] = browser.cookies.items()
    assert browser.get(JOBS).status_code == 401
    assert browser.get(JOBS, headers={"Cookie": f"{name}=9{value[1:]}"}).status_code == 401


def test_signing_out_ends_that_session_for_good_and_no_other(app, queue, browser, monkeypatch):
    [(name, value)], other = browser.cookies.items(), TestClient(app, follow_redirects=False)
    other.get("/login?token=a-token")
    assert browser.post("/logout", headers={"Origin": "http://testserver:1"}).status_code == 401
    assert browser.get(JOBS).status_code == 200
    assert browser.post("/logout").headers["location"] == "/login"
    assert not browser.cookies
    assert "signed out" in browser.post(JOBS, headers={"Origin": "http://testserver"}).json()["detail"]
    restarted = TestClient(RequireToken(Response(), "a-token", queue.settings))
    assert restarted.get(JOBS, headers={"Cookie": f"{name}={value}"}).status_code == 401
    assert restarted.get(JOBS, headers={"Cookie": f"{name}={other.cookies[name]}"}).status_code == 200

    expires = int(time.time()) + 60  # An earlier version's cookie has no random part.
    signature = hmac.new(b"a-token", f"{expires} testserver".encode(), "sha256").hexdigest()
    earlier = {"Cookie": f"{name}={expires}.{signature}"}
    assert browser.get(JOBS, headers=earlier).status_code == 200
    browser.post("/logout", headers=earlier)
    assert browser.get(JOBS, headers=earlier).status_code == 401
    monkeypatch.setattr(sessions, "time", type("Clock", (), {"time": lambda: expires}))
    other.post("/logout")
    assert len(list((queue.settings.home / "secrets" / "signed-out").iterdir())) == 2


def test_guessing_is_slowed_down_for_that_address_alone(app, browser):
    def guess(client, token):
        by_form = client.post("/login", data={"token": token})
        return by_form.status_code, client.get(JOBS, headers={"Authorization": f"Bearer {token}"}).status_code

    assert [guess(browser, str(number)) for number in range(11)] == [(401, 401)] * 10 + [(429, 429)]
    assert guess(browser, "a-token") == (429, 429)
    assert 0 < int(browser.get("/login?token=x").headers["retry-after"]) <= 60
    assert browser.get(JOBS).status_code == 200  # A user who has signed in stays signed in.
    assert guess(TestClient(app, client=("192.0.2.1", 1), follow_redirects=False), "a-token") == (303, 200)


def test_gradio_stores_serves_and_fetches_no_file_even_with_the_token(server):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url, api = f"http://127.0.0.1:{site.server_port}/a.png", server.api
        assert api.post("/gradio_api/upload", files={"files": ("a.html", b"<script>")}).status_code == 404
        for route in (f"file={url}", f"proxy={url}", f"file={server.home}/secrets/token"):
            assert api.get(f"/gradio_api/{route}").status_code == 404
        event = {"fn_index": 0, "session_hash": "a", "data": [{"path": url, "meta": {"_type": "gradio.FileData"}}]}
        assert api.post("/gradio_api/run/predict", json=event).status_code == 422
        for job in ({"model": {"base": url}}, {"data": [{"path": url}]}):
            assert api.post(JOBS, json={"model": {"base": url}, "data": [{"path": url}]} | job).status_code == 422
        site.shutdown()
    assert asked == []


def test_the_browser_is_told_to_load_nothing_from_elsewhere(api):
    docs = api.get("/docs")
    assert "default-src 'self'" in docs.headers["content-security-policy"]
    linked = re.findall(r'(?:src|href)="([^"]+)"', docs.text)
    assert [api.get(path).status_code for path in linked if path.startswith("/")] == [200] * len(linked) != []


def test_bodies_past_their_limit_are_refused_and_leave_nothing(queue):
    app = create_app(replace(queue.settings, upload_bytes=1000), "a-token")
    api = TestClient(app, headers={"Authorization": "Bearer a-token"})
    assert api.post("/api/v1/datasets", files={"files": ("a.png", bytes(2000))}).status_code == 413
    head = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'
    unstated = {"content": iter([head, bytes(2000)]), "headers": {"Content-Type": "multipart/form-data; boundary=b"}}
    assert api.post("/api/v1/datasets", **unstated).status_code == 413
    assert not list(queue.settings.folder("datasets").iterdir())
    assert api.post(JOBS, json={"name": "a" * 2000}).status_code == 422
    assert api.post(JOBS, json={"name": "a" * 2**25}).status_code == 413
