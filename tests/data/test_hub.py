"""The hub's own client, against a server on loopback that refuses as the hub does."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading

ASK = """
import json, sys
import jaxntp
from jaxntp.data import load_tokenizer
from jaxntp.errors import UserError
for name in sys.argv[1:]:
    for load in (load_tokenizer, jaxntp.load):
        try:
            load(name)
        except UserError as error:
            print(json.dumps([name, str(error)]))
"""
REFUSALS = {
    "gated": (403, {"X-Error-Code": "GatedRepo"}),
    "anonymous": (401, {"X-Error-Code": "GatedRepo"}),
    "narrow-token": (403, {"X-Error-Message": "Please enable access to public gated repositories"}),
    "absent": (404, {"X-Error-Code": "RepoNotFound"}),
}
CAUSES = {
    "owner/gated": "owner/gated is gated",
    "owner/anonymous": "owner/anonymous is gated",
    "owner/narrow-token": "refused access to owner/narrow-token (403 Forbidden: Please enable",
    "owner/absent": "not a file or folder here, nor a model",
    "tokenizers/mien": "tokenizers/mien does not exist",
    "mien/spiece.vocab": "mien/spiece.vocab does not exist",
}


class Hub(http.server.BaseHTTPRequestHandler):
    """A gated model's list of files is public; the files are not."""

    def do_GET(self):
        self.server.asked.append(self.path)
        name = self.path.partition("owner/")[2].partition("/")[0].partition("?")[0]
        (status, headers), body = REFUSALS.get(name, (404, {})), {}
        if self.path.startswith("/api/models/") and name != "absent":
            status, headers, body = 200, {}, {"id": name, "sha": "0" * 40, "siblings": [{"rfilename": "config.json"}]}
            if "/tree/" in self.path:
                body = [{"type": "file", "path": "config.json", "size": 2, "oid": "1" * 40}]
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()


class OpenHub(Hub):
    def do_GET(self):
        if self.path.startswith("/api/"):
            return super().do_GET()
        self.send_response(200)
        for header in {"X-Repo-Commit": "0" * 40, "ETag": "1" * 40, "Content-Length": "2"}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"{}" * (self.command == "GET"))


@contextlib.contextmanager
def serving(handler, tmp_path):
    """The server, and an environment in which it is the hub."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield server, environment
        finally:
            server.shutdown()


DOWNLOAD = """
import resource, threading
from huggingface_hub.utils import are_progress_bars_disabled
from jaxntp.data import hub
hub.download("owner/silent", ["*"])
hub.progress.report = print
hub.download("owner/told", ["*"])
hub.progress.report = lambda *_: None
assert not are_progress_bars_disabled() and threading.active_count() == 1
resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
try:
    hub.download("owner/large", ["*"])
except ValueError as error:
    print(error)
"""


def test_a_download_draws_nothing_reports_its_bytes_and_names_a_failed_write(tmp_path):
    with serving(OpenHub, tmp_path) as (_, environment):
        environment["TQDM_POSITION"] = "-1"  # bars even without a terminal
        done = subprocess.run([sys.executable, "-c", DOWNLOAD], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "%|" not in done.stderr
    *reports, refusal = done.stdout.splitlines()
    assert reports == ["downloading owner/told 2 2"]
    assert refusal.startswith(f"{tmp_path / 'home/hub'} could not be written (File too large)")


def test_each_refusal_names_its_cause_and_a_mistyped_path_stays_here(tmp_path):
    (tmp_path / "tokenizers").mkdir()
    with serving(Hub, tmp_path) as (server, environment):
        printed = subprocess.check_output([sys.executable, "-P", "-c", ASK, *CAUSES], cwd=tmp_path, env=environment)
    messages = list(map(json.loads, printed.splitlines()))
    assert len(messages) == 2 * len(CAUSES)
    for name, message in messages:
        assert CAUSES[name] in message
    assert not any("mien" in path for path in server.asked)
