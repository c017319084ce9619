"""A Hub on loopback, with the routes that the real client uses, and faults on request."""

import base64
import hashlib
import io
import json
import re
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.parse import unquote, urlsplit

TOKEN, READER = "hf_writerSecret123", "hf_readerSecret456"
NARROW = "hf_fineGrainedSecret789"  # may write nowhere, which whoami does not show
ROLES = {TOKEN: "write", READER: "read", NARROW: "fineGrained"}
# Added to `hub.env`, this uploads by Xet.
XET_ENV = {
    "HF_HUB_DISABLE_XET": "0", "HF_XET_TELEMETRY_ENABLED": "0", "HF_XET_XORB_COMPRESSION_POLICY": "none",
    "HF_XET_CLIENT_RETRY_BASE_DELAY": "10ms", "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "2",
}  # fmt: skip
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    pull_requests: int = 0
    commits: dict = field(default_factory=dict)  # id -> {name: bytes}, oldest first

    def commit(self, files):
        self.commits[sha256(repr((len(self.commits), sorted(files))).encode() + b"".join(files.values()))[:40]] = files

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]


class Refusal(Exception):
    pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.log = {}, {}, []
        self.xorbs = {}  # Xet's blocks: hash -> chunks
        # Takes "METHOD path". May return a status, "drop", or "drop after" for a request that takes effect unanswered.
        # A pair is a status and its headers.
        self.fault = lambda request: None
        # Takes "METHOD path", halfway through a body of 1 MB or more in either direction. It may wait.
        self.halfway = lambda request: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, address):
        """Clients that are cancelled hang up."""

    def add(self, name, folder, prefix="", **options):
        files = {prefix + str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self.repos.setdefault(name, Repo(**options)).commit(files)
        return self.repos[name].head

    def requests(self, pattern):
        return [request for request, _ in self.log if re.search(pattern, request)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def log_message(self, *_):
        pass

    def serve(self):
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length // 2)
        if length >= 10**6:
            self.server.halfway(request)
        self.body += self.rfile.read(length - length // 2)
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.log.append((request, self.token))
        fault = self.server.fault(request)
        try:
            if isinstance(fault, int):
                raise Refusal(fault, {"Retry-After": "0"})
            if isinstance(fault, tuple):
                raise Refusal(*fault)
            answer = fault == "drop" or self.route(request)
        except Refusal as refusal:
            answer = refusal.args[0], {"error": f"refused, for {self.token}"}, refusal.args[1]
        if fault in ("drop", "drop after"):
            self.close_connection = True
            return
        status, content, headers = answer
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2])
            if len(data) >= 10**6:
                self.wfile.flush()
                self.server.halfway(request)
            self.wfile.write(data[len(data) // 2 :])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def route(self, request):
        routes = {
            "GET /api/whoami-v2": self.whoami,
            "POST /api/repos/create": self.create,
            "DELETE /api/repos/delete": self.delete,
            rf"GET /api/models/{REPO}/refs": self.refs,
            "POST /api/validate-yaml": lambda: {},
            rf"GET /api/models/{REPO}/revision/(?P<revision>.+)": self.info,
            rf"GET /api/models/{REPO}/tree/(?P<revision>\w+)": self.tree,
            rf"(?:GET|HEAD) /{REPO}/resolve/(?P<revision>\w+)/(?P<name>.+)": self.resolve,
            rf"POST /api/models/{REPO}/preupload/main": self.preupload,
            rf"POST /{REPO}\.git/info/lfs/objects/batch": self.batch,
            rf"GET /api/models/{REPO}/xet-write-token/main": self.xet_token,
            r"POST /v1/xorbs/default/(?P<xorb>\w+)": self.store_xorb,
            "POST /v1/shards": self.assemble,
            r"PUT /blobs/(?P<oid>\w+)": self.store,
            rf"POST /api/models/{REPO}/commit/main": self.commit,
        }
        for pattern, handle in routes.items():
            if match := re.fullmatch(pattern, request):
                answer = handle(**match.groupdict())
                return answer if isinstance(answer, tuple) else (200, answer, {})
        raise Refusal(404, {})

    def readable(self, repo, revision="main"):
        found = self.server.repos.get(repo)
        if not found or (found.private and self.token not in (TOKEN, READER)):
            raise Refusal(404 if self.token in (TOKEN, READER) else 401, {"X-Error-Code": "RepoNotFound"})
        if (commit := found.head if revision == "main" else revision) not in found.commits:
            raise Refusal(404, {"X-Error-Code": "RevisionNotFound"})
        return commit, found.commits[commit]

    def require_writer(self):
        if self.token != TOKEN:
            raise Refusal(403 if self.token in ROLES else 401, {})

    def whoami(self):
        if self.token not in ROLES:
            raise Refusal(401, {})
        return {"name": "me", "orgs": [{"name": "org"}], "auth": {"accessToken": {"role": ROLES[self.token]}}}

    def delete(self):
        self.require_writer()
        del self.server.repos["{organization}/{name}".format(**json.loads(self.body))]
        return {}

    def refs(self, repo):
        main = {"name": "main", "ref": "refs/heads/main", "targetCommit": self.readable(repo)[0]}
        proposed = [main | {"name": "1", "ref": "refs/pr/1"}] * self.server.repos[repo].pull_requests
        return {"branches": [main], "converts": [], "tags": [], "pullRequests": proposed}

    def create(self):
        self.require_writer()
        asked = json.loads(self.body)
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        if name in self.server.repos:
            return 409, {"error": "exists", "url": f"{self.server.url}/{name}"}, {}
        self.server.repos[name] = Repo(private=asked.get("private") or asked.get("visibility") == "private")
        self.server.repos[name].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        return {"url": f"{self.server.url}/{name}"}

    def info(self, repo, revision):
        commit, files = self.readable(repo, revision)
        return {
            "id": repo,
            "sha": commit,
            "private": self.server.repos[repo].private,
            "siblings": [{"rfilename": name} for name in files],
        }

    def tree(self, repo, revision):
        return [
            {"type": "file", "path": name, "size": len(data), "oid": sha256(data)[:40]}
            | (
                {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}}
                if name.endswith("safetensors")
                else {}
            )
            for name, data in self.readable(repo, revision)[1].items()
        ]

    def resolve(self, repo, revision, name):
        commit, files = self.readable(repo, revision)
        if self.server.repos[repo].gated and self.token != TOKEN:
            raise Refusal(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            raise Refusal(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, headers = files[name], {"ETag": f'"{sha256(files[name])}"', "X-Repo-Commit": commit}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), int(wanted[2] or len(data) - 1) + 1
            return 206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        return 200, data, headers

    def preupload(self, repo):
        self.require_writer()
        self.readable(repo)
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if name.endswith("safetensors") else "regular" for name in names}
        return {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]}

    def batch(self, repo):
        self.require_writer()
        upload = lambda oid: {"actions": {"upload": {"href": f"{self.server.url}/blobs/{oid}"}}}  # noqa: E731
        objects = json.loads(self.body)["objects"]
        return {
            "objects": [item | ({} if item["oid"] in self.server.blobs else upload(item["oid"])) for item in objects]
        }

    def store(self, oid):
        if sha256(self.body) != oid:
            raise Refusal(400, {})
        self.server.blobs[oid] = self.body
        return {}

    def xet_token(self, repo):
        self.require_writer()
        self.readable(repo)
        url, expiry = self.server.url, int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": expiry}
        return 200, {"casUrl": url, "accessToken": "xet", "exp": expiry}, headers

    def store_xorb(self, xorb):
        """Each chunk has 8 bytes of header. The client must be set not to compress, as XET_ENV does."""
        body, chunks = io.BytesIO(self.body), []
        while header := body.read(8):
            chunks.append(body.read(int.from_bytes(header[1:4], "little")))
        self.server.xorbs[xorb] = chunks
        return {"was_inserted": True}

    def assemble(self):
        """Xet's "shard" lists each file as ranges of chunks. Its records have 48 bytes, and start with a hash."""
        records = struct.iter_unpack("<32s4I", self.body[48 : len(self.body) // 48 * 48])
        for file_hash, flags, count, _, _ in records:
            if file_hash == b"\xff" * 32:  # the end of the files
                break
            data = b""
            for xorb, _, _, start, stop in list(islice(records, count)):
                name = "".join(f"{word:016x}" for word in struct.unpack("<4Q", xorb))
                data += b"".join(self.server.xorbs[name][start:stop])
            list(islice(records, count * (flags >> 31) + (flags >> 30 & 1)))  # range hashes, and the sha256
            self.server.blobs[sha256(data)] = data
        return {"result": 1}

    def commit(self, repo):
        self.require_writer()
        head, files = self.readable(repo)
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                raise Refusal(412, {})
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.server.blobs[value["oid"]]
                )
        self.server.repos[repo].commit(files)
        oid = self.server.repos[repo].head
        return {"commitUrl": f"{self.server.url}/{repo}/commit/{oid}", "commitOid": oid}
