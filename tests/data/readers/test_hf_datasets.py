"""Against what the `datasets` library itself saves and loads: local folders, and a hub on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

from jaxntp.data.readers.finding import absolute
from jaxntp.errors import UserError

CARD = """---
configs:
- config_name: short
  default: true
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: long
  data_files: [{split: train, path: c.jsonl}]
---
"""
TEXTS = {"a.jsonl": ["one", "two", "漢字"], "b.jsonl": ["three"], "c.jsonl": ["four and five"]}
FILES = {"README.md": CARD.encode()} | {
    name: "".join(json.dumps({"text": text}) + "\n" for text in texts).encode() for name, texts in TEXTS.items()
}
COMMIT = "1" * 40


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def test_a_saved_dataset_gives_its_rows_and_nothing_that_lies_beside_them(datasets, tmp_path, as_bytes, texts_of):
    train = datasets.Dataset.from_dict({"text": ["a", None, "b", "c", "d"], "meta": [{"title": "t"}] * 5})
    datasets.DatasetDict(train=train.select([0, 1, 2, 4]), test=train.select([3])).save_to_disk(
        tmp_path / "saved", num_shards={"train": 2, "test": 1}
    )
    datasets.load_from_disk(tmp_path / "saved/train").map(lambda row: {"text": "from the cache of a map"})
    assert len(list(tmp_path.glob("saved/train/*.arrow"))) == 3
    assert texts_of(as_bytes(tmp_path / "saved")) == texts_of(as_bytes(tmp_path / "saved/train")) == ["a", "b", "d"]
    assert texts_of(as_bytes(tmp_path / "saved/test", field="meta.title")) == ["t"]


def test_a_local_dataset_has_configs_and_splits(datasets, tmp_path, monkeypatch, as_bytes, texts_of, capfd):
    (tmp_path / "toy").mkdir()
    for name, content in FILES.items():
        (tmp_path / "toy" / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    assert absolute("hf:toy/long:train") == f"hf:{tmp_path}/toy/long:train"
    for source, expected in [("", "a.jsonl"), ("/short:test", "b.jsonl"), ("/long", "c.jsonl")]:
        assert texts_of(as_bytes(f"hf:toy{source}")) == TEXTS[expected]
    assert texts_of(as_bytes("hf:toy:train[1:2]")) == ["two"]
    assert capfd.readouterr() == ("", "")
    for source, message in [("hf:toy:dev", "Unknown split.*train"), ("hf:toy/none", "no folder here")]:
        with pytest.raises(UserError, match=message):
            as_bytes(source)


def test_without_the_library_the_message_names_the_extra(monkeypatch, as_bytes):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"jaxntp\[datasets\]"):
        as_bytes("hf:owner/toy")


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        listing = [
            {"type": "file", "path": name, "size": len(content), "oid": COMMIT} for name, content in FILES.items()
        ]
        status, content, headers = 200, None, {"X-Repo-Commit": COMMIT}
        if "owner/toy" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path and (content := FILES.get(path.rpartition("/")[2])) is None:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif "/paths-info/" in path:
            content = json.dumps([each for each in listing if each["path"] in body]).encode()
        elif "/tree/" in path:
            content = json.dumps(listing).encode()
        elif content is None:
            siblings = [{"rfilename": name} for name in FILES]
            content = json.dumps({"id": "owner/toy", "sha": COMMIT, "siblings": siblings}).encode()
        content = content or b"{}"
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(content), "ETag": hashlib.sha1(content).hexdigest()}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = answer


SCRIPT = """
import jaxntp
print(jaxntp.prepare("hf:owner/toy/short:train", "out", tokenizer="bytes")["tokens"])
try:
    jaxntp.prepare("hf:owner/other", "other", tokenizer="bytes")
except jaxntp.UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_dataset_comes_from_the_hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    tokens, refusal = done.stdout.splitlines()
    assert int(tokens) == sum(len(text.encode()) + 2 for text in TEXTS["a.jsonl"])
    assert "hf:owner/other cannot be read" in refusal and "hf auth login" in refusal
