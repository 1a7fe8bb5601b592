"""The one boundary: every request but health and sign-in needs the token, or the cookie that signing in gives."""

import hmac
import secrets
from http import HTTPStatus
from urllib.parse import parse_qs

from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tinct_core.files import atomic_file, locked
from tinct_core.settings import Settings

HEALTH, SIGN_IN = "/healthz", "/login"
COOKIE_SECONDS = 30 * 24 * 3600
MAX_SIGN_IN_BYTES = 4096
# Gradio would read files or fetch URLs through these. The page uses neither.
CLOSED = ("/gradio_api/file=", "/gradio_api/file/", "/gradio_api/proxy=")

SIGN_IN_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,"><title>Sign in to Tinct</title>
<body style="font: 16px/1.5 system-ui; max-width: 24rem; margin: 15vh auto; padding: 0 1rem">
<h1>Tinct</h1><p>{message}</p>
<form method="post" action="/login" style="display: flex; gap: .5rem">
<input name="token" type="password" aria-label="Token" autofocus required style="flex: 1; padding: .5rem">
<button style="padding: .5rem 1rem">Sign in</button></form></body></html>"""


def ensure_token(settings: Settings) -> str:
    """TINCT_TOKEN, or one made on first use and kept where only this user can read it."""
    if settings.token:
        return settings.token
    with locked(settings.folder(settings.token_file.parent.name) / ".lock", wait=True):
        if not settings.token_file.exists() or not settings.token_file.read_text().strip():
            with atomic_file(settings.token_file) as partial:
                partial.touch(mode=0o600)
                partial.write_text(secrets.token_urlsafe(32))
    return settings.token_file.read_text().strip()


class RequireToken:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        # Derived, so that a stolen cookie does not give away the token. Browsers share cookies between ports, so
        # the name is too: two servers on one host do not sign each other out.
        self._cookie_name = f"tinct-{hmac.new(token.encode(), b'name', 'sha256').hexdigest()[:8]}"
        self._cookie = hmac.new(token.encode(), b"session", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp
        if scope["type"] == "lifespan" or (scope["type"] == "http" and scope["path"] == HEALTH):
            answer = self._app
        elif scope["type"] == "http" and scope["path"] == SIGN_IN:
            answer = await self._sign_in(Request(scope, receive))
        elif not self._is_signed_in(HTTPConnection(scope)):
            answer = _denial(HTTPConnection(scope)) if scope["type"] == "http" else WebSocketClose(1008)
        else:
            answer = Response(status_code=HTTPStatus.NOT_FOUND) if scope["path"].startswith(CLOSED) else self._app
        await answer(scope, receive, send)

    def _is_signed_in(self, request: HTTPConnection) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return _same(bearer.strip(), self._token)
        # SameSite does not tell ports apart, so another local server's page would send the cookie too.
        origin = request.headers.get("origin")
        from_here = origin is None or origin.partition("://")[2] == request.headers.get("host")
        return from_here and _same(request.cookies.get(self._cookie_name, ""), self._cookie)

    async def _sign_in(self, request: Request) -> Response:
        given = request.query_params.get("token")
        if request.method == "POST":
            length = request.headers.get("content-length", "")
            small = length.isdecimal() and int(length) <= MAX_SIGN_IN_BYTES
            given = parse_qs((await request.body()).decode("latin-1")).get("token", [""])[0] if small else ""
        if given is None:
            return HTMLResponse(SIGN_IN_PAGE.format(message="Open the link that Tinct printed, or enter its token."))
        if not _same(given.strip(), self._token):
            return HTMLResponse(SIGN_IN_PAGE.format(message="That is not the token."), HTTPStatus.UNAUTHORIZED)
        response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
        secure = request.url.scheme == "https"
        response.set_cookie(self._cookie_name, self._cookie, COOKIE_SECONDS, httponly=True, secure=secure)
        return response


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _denial(request: HTTPConnection) -> Response:
    headers = {"WWW-Authenticate": "Bearer"}
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(SIGN_IN_PAGE.format(message="Enter the token."), HTTPStatus.UNAUTHORIZED, headers)
    detail = "send the token as `Authorization: Bearer TOKEN`"
    return JSONResponse({"detail": detail}, HTTPStatus.UNAUTHORIZED, headers)
