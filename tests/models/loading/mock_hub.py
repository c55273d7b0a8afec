"""A Hugging Face Hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c" * 40


class Hub(http.server.ThreadingHTTPServer):
    """Serves `folders[name]`, or else `folder`. A file in `failures` gets that status."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.folders = {}
        self.commit = COMMIT
        self.earlier_folders = {}  # by commit
        self.failures = {}
        self.is_mirror = False
        self.token = None  # if set, a request without it gets a 401
        self.requests = []  # the path and the Authorization header of each

    def push(self, folder, commit):
        self.earlier_folders[self.commit] = self.folder
        self.folder = folder
        self.commit = commit


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = self.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def answer(self, path):
        hub = self.server
        hub.requests.append((path, self.headers["Authorization"]))
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        parts = path.removeprefix("/api/models").split("/")[1:]
        name, inner_path = "/".join(parts[:2]), "/".join(parts[4:])
        folder = hub.folders.get(name, hub.folder)
        if path.startswith("/api/"):
            files = [
                {"type": "file", "path": str(x.relative_to(folder)), "size": x.stat().st_size}
                for x in (folder / inner_path).rglob("*")
                if x.is_file()
            ]
            siblings = [{"rfilename": file["path"]} for file in files]
            listing = {"id": name, "sha": hub.commit, "siblings": siblings}
            if "/tree/" in path:
                listing = [file | {"oid": "0"} for file in files]
            return 200, {}, json.dumps(listing).encode()
        commit = parts[3] if parts[3] in hub.earlier_folders else hub.commit
        file = hub.earlier_folders.get(commit, folder) / inner_path
        if file.name in hub.failures:
            return hub.failures[file.name], {}, b""
        if not file.is_file():
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return 404, {} if hub.is_mirror else headers, b""
        body = file.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder, tmp_path, monkeypatch):
    """This process and its children use the hub, and `tmp_path / "cache"` as the default cache."""
    from transformers.utils import hub as transformers_hub

    server = Hub(folder)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    # First, so that a client that this creates goes back to the usual endpoint afterwards.
    monkeypatch.setattr(transformers_hub.hf_api(), "endpoint", server.endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
