"""A Hugging Face hub on the loopback interface, whose faults a test can script."""

import contextlib
import hashlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPO = "org/model"


def etag_of(name, data, git_hash="sha1"):
    if name.endswith((".safetensors", ".gguf")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.new(git_hash, b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Request:
    method: str
    revision: str
    name: str
    token: str | None
    range: str | None


@dataclass
class Fault:
    """Changes the next `times` replies to `method` for the file `name`."""

    method: str
    name: str
    times: int = 1
    status: int | None = None
    headers: dict = field(default_factory=dict)  # None removes a header.
    body: bytes | None = None
    cut_after: int | None = None
    stall: bool = False  # At the cut, waits for `MockHub.release`.
    ignore_range: bool = False


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.faults = []
        self.storage = None  # Another MockHub, to which weights are redirected.
        self.is_mirror = False  # Mirrors do not say what a 404 is about.
        self.git_hash = "sha1"  # Of commits, and of the files that Git holds.
        self.expired_token = None
        self.is_private = False
        self.stalled = threading.Event()
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.release.set()
        self.shutdown()
        self.server_close()

    def commit(self, files, ref="main"):
        commit = hashlib.new(self.git_hash, repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def fail(self, *arguments, **options):
        self.faults.append(Fault(*arguments, **options))

    def downloads(self, name=None):
        return [r for r in self.requests if r.method == "GET" and name in (None, r.name)]

    def take_fault(self, request):
        for fault in self.faults:
            if fault.times and (fault.method, fault.name) == (request.method, request.name):
                fault.times -= 1
                return fault
        return Fault(request.method, request.name)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        # A listing is a request with no name.
        path = self.path.replace("/api/models/", "/").replace("/revision/", "/resolve/")
        repo, _, rest = path[1:].partition("/resolve/")
        revision, _, name = (unquote(part) for part in rest.partition("/"))
        token, span = self.headers["Authorization"], self.headers["Range"]
        request = Request(self.command, revision, name, token, span)
        self.server.requests.append(request)
        fault = self.server.take_fault(request)
        if fault.status:
            self.reply(fault, fault.status, {}, b"an error page")
        elif token == f"Bearer {self.server.expired_token}":
            self.reply(fault, 401, {"X-Error-Message": "The token has expired"}, b"")
        elif self.server.is_private and not token:
            self.reply(fault, 404 if self.server.is_mirror else 401, {}, b"")
        elif repo == "org/renamed":
            self.reply(fault, 307, {"Location": f"/{REPO}/resolve/{rest}"}, b"moved")
        elif repo != REPO:
            self.reply(fault, 404, {"X-Error-Code": "RepoNotFound"}, b"")
        else:
            self.reply(fault, *self.look_up(request, fault))

    def look_up(self, request, fault):
        hub, name = self.server, request.name
        commit = hub.refs.get(request.revision, request.revision)
        if commit not in hub.commits:
            return 404, {} if hub.is_mirror else {"X-Error-Code": "RevisionNotFound"}, b""
        if not name:
            files = [{"rfilename": file} for file in hub.commits[commit]]
            return 200, {}, fault.body or json.dumps({"sha": commit, "siblings": files}).encode()
        headers = {"X-Repo-Commit": commit}
        data = hub.commits[commit].get(name)
        if data is None:
            return 404, {} if hub.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}, b""
        etag = f'"{etag_of(name, data, hub.git_hash)}"'
        if hub.storage and name.endswith(".safetensors"):
            headers["Location"] = f"{hub.storage.url}/{REPO}/resolve/{commit}/{quote(name)}"
            headers |= {"X-Linked-Etag": etag, "X-Linked-Size": len(data)}
            return 302, headers, b"moved"
        headers["ETag"] = etag
        data = data if fault.body is None else fault.body
        if request.range and not fault.ignore_range:
            start = int(request.range.removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            return 206, headers, data[start:]
        return 200, headers, data

    def reply(self, fault, status, headers, body):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | headers | fault.headers).items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(body[: fault.cut_after])
        if fault.stall:
            self.server.stalled.set()
            self.server.release.wait(60)
            self.wfile.write(body[fault.cut_after :])
        elif fault.cut_after is not None:
            self.close_connection = True
