"""A stand-in for Cloud Storage's JSON API, with what gcsfs and TensorStore use of it: no appends and no folders.

`python object_store.py FOLDER COMMAND...` runs the command beside it, inside a network namespace that has only
loopback. The one bucket's objects are read from FOLDER first and written back there last.
"""

import email
import http.server
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

objects, uploads = {}, {}
generations, guard = itertools.count(time.time_ns() // 1000), threading.Lock()


def describe(name):
    content, generation = objects[name]
    stamp = "2026-01-01T00:00:00.000Z"
    sizes = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
    return {"kind": "storage#object", "bucket": "bucket", "name": name, "updated": stamp, "timeCreated": stamp, **sizes}


def listing(query):
    prefix, names, folders = query.get("prefix", ""), [], set()
    for name in sorted(objects):
        if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
            head, slash, _ = name[len(prefix) :].partition(query.get("delimiter", "\0"))
            folders.add(prefix + head + slash) if slash else names.append(name)
    return {"kind": "storage#objects", "items": list(map(describe, names)), "prefixes": sorted(folders)}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def log_message(self, *args):
        pass

    def serve(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with guard:
            status, content, headers = self.answer(url.path, dict(parse_qsl(url.query)), body)
        if content is None:
            content = {"error": {"code": status, "message": self.responses[status][0]}} if status >= 400 else b""
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, path, query, body):
        _, found, rest = path.partition("/b/bucket")
        name = unquote(rest.removeprefix("/o").removeprefix("/"))
        if not found:
            return 404, None, {}
        if path.startswith("/upload"):
            return self.upload(query, body)
        if not name:
            return 200, listing(query) if rest else {"kind": "storage#bucket", "name": "bucket"}, {}
        source, moving, target = name.partition("/moveTo/o/")
        if source not in objects:
            return 404, None, {}
        content, generation = objects[source]
        if moving:
            return self.store(target, objects.pop(source)[0], {})
        if query.get("ifGenerationMatch", str(generation)) != str(generation):
            return 412, None, {}
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, None, {}
        if self.command == "DELETE":
            del objects[name]
            return 204, None, {}
        return self.download(content, generation) if query.get("alt") == "media" else (200, describe(name), {})

    def download(self, content, generation):
        headers = {"x-goog-generation": generation, "Content-Type": "application/octet-stream"}
        if "Range" not in self.headers:
            return 200, content, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        span = range(len(content))[
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        ]
        if not span:
            return 416, None, {}
        return (
            206,
            content[span.start : span.stop],
            headers | {"Content-Range": f"bytes {span[0]}-{span[-1]}/{len(content)}"},
        )

    def upload(self, query, body):
        if "upload_id" in query:
            name, parts = uploads[query["upload_id"]]
            parts.append(body)
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, None, {"Range": f"bytes=0-{sum(map(len, parts)) - 1}"}
            return self.store(name, b"".join(parts), {})
        if query["uploadType"] == "resumable":
            uploads[key := str(next(generations))] = query.get("name") or json.loads(body)["name"], []
            return 200, None, {"Location": f"http://{self.headers['Host']}{self.path}&upload_id={key}"}
        if query["uploadType"] == "multipart":
            boundary = email.message_from_string(f"Content-Type: {self.headers['Content-Type']}").get_boundary()
            settings, content = (part.split(b"\n\n", 1)[1] for part in body.split(f"\n--{boundary}".encode())[:2])
            return self.store(json.loads(settings)["name"], content, query)
        return self.store(query["name"], body, query)

    def store(self, name, content, query):
        current = str(objects.get(name, (b"", 0))[1])
        if query.get("ifGenerationMatch", current) != current:
            return 412, None, {}
        objects[name] = content, next(generations)
        return 200, describe(name), {}


def main(folder, command):
    assert [line.split(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for file in filter(Path.is_file, folder.rglob("*")):
        objects[file.relative_to(folder).as_posix().removesuffix("%2F") + "/" * file.name.endswith("%2F")] = (
            file.read_bytes(),
            next(generations),
        )
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: isinstance(sys.exception(), ConnectionError) or traceback.print_exc()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"127.0.0.1:{server.server_port}"
    # Each client is told that this is the service, and to look for no credentials and no metadata service.
    variables = dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}")
    variables |= dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address)
    variables |= {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
    variables |= {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "none.json"), "FSSPEC_GCS_TOKEN": "anon"}
    variables |= {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "none", "TENSORSTORE_GCS_HTTP_VERSION": "1.1"}
    status = subprocess.run(command, env=os.environ | variables).returncode
    shutil.rmtree(folder, ignore_errors=True)  # an empty bucket leaves none
    for name, (content, _) in objects.items():
        file = folder / (name.removesuffix("/") + "%2F" * name.endswith("/"))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    counters = dict(zip(*map(str.split, Path("/proc/net/snmp").read_text().splitlines()[:2]), strict=True))
    assert counters["OutNoRoutes"] == "0", "something tried to leave loopback"
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
