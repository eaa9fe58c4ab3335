"""A stand-in for the Hugging Face Hub, on the loopback address."""

import contextlib
import hashlib
import http.server
import json
import threading
import time
import types

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from infini.loaders import hub


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.is_silent:
            self.server.closing.wait()
            return
        path = self.path.partition("?")[0]
        status, error_code, body = self.server.answer(path)
        commit = next((each for each in self.server.history if each in path), self.server.commit)
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        if status == 200 or error_code == "EntryNotFound":
            self.send_header("X-Repo-Commit", commit)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class Hub(http.server.ThreadingHTTPServer):
    """Serves `folder` as the repository owner/name, whose main branch is at `commit`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commit, self.extra_names = folder, "1" * 40, []
        self.history = {}
        """The folders of the earlier commits that still exist."""
        self.faults = {}
        """For a part of a path, the statuses and error codes of the next answers."""
        self.is_bare = False
        """Whether, as some mirrors do, it lists no files and gives no error codes."""
        self.is_silent, self.closing = False, threading.Event()
        self.requests, self.waits = [], []

    def answer(self, path):
        for part, faults in self.faults.items():
            if part in path and faults:
                return *faults.pop(0), b""
        revision, _, name = path.removeprefix("/owner/name/resolve/").partition("/")
        folder = self.history.get(revision, self.folder)
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*.*")}
        if path.startswith("/api/models/owner/name/tree/") and not self.is_bare:
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            return 200, None, json.dumps(tree).encode()
        if path.removesuffix("/revision/main") == "/api/models/owner/name" and not self.is_bare:
            siblings = [{"rfilename": name} for name in [*files, *self.extra_names]]
            info = {"id": "owner/name", "sha": self.commit, "siblings": siblings}
            return 200, None, json.dumps(info).encode()
        if not path.startswith("/owner/name/"):
            missing = "Repo"
        elif revision not in ("main", self.commit, *self.history):
            missing = "Revision"
        elif name not in files:
            missing = "Entry"
        else:
            return 200, None, files[name].read_bytes()
        return 404, None if self.is_bare else f"{missing}NotFound", b""

    def go_offline(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serving(folder, cache):
    """Points the Hub's client at a stand-in. Waits before a retry are noted, and take no time."""
    with Hub(folder) as server, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(hf_api.api, "endpoint", endpoint)
        patch.setenv("NO_PROXY", "*")
        clock = types.SimpleNamespace(**{**vars(time), "sleep": server.waits.append})
        for module in (_http, hub):
            patch.setattr(module, "time", clock)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.go_offline()
