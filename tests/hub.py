"""A stand-in for the Hub on loopback, which serves folders as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34
GATED = "owner/gated"


@contextmanager
def fake_hub(repositories, cache):
    """Yields the environment that points a process at it, and the list of files that were downloaded."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
            repository = f"{owner}/{name}"
            folder = repositories.get(repository)
            if repository == GATED:
                return self.answer(b"{}", 403, {"X-Error-Code": "GatedRepo"})
            if folder is None:
                return self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
            if rest[:1] == ["resolve"]:
                file = "/".join(rest[2:])
                content = (folder / file).read_bytes()
                downloads.extend([file] if self.command == "GET" else [])
                return self.answer(content, 200, {"X-Repo-Commit": rest[1], "ETag": hashlib.sha1(content).hexdigest()})
            if rest[:1] == ["tree"]:
                files = [file for file in folder.rglob("*") if file.is_file()]
                tree = [
                    {"type": "file", "path": str(file.relative_to(folder)), "size": file.stat().st_size, "oid": COMMIT}
                    for file in files
                ]
                return self.answer(json.dumps(tree).encode())
            return self.answer(json.dumps({"id": repository, "sha": COMMIT}).encode())

        do_HEAD = do_GET  # noqa: N815

        def answer(self, content, status=200, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {"HF_ENDPOINT": endpoint, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}, downloads
        finally:
            server.shutdown()
