"""A stand-in for the Hugging Face Hub on loopback, with the routes that huggingface_hub calls when Xet is off."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_test", "someone"
MISSING = 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs = {}, {}  # A repository has `private` and `files`.
        self.refuses_uploads = False

    def answer(self, method, path, body, token):
        if path.startswith("/blobs/"):
            if self.refuses_uploads:
                return 403, {"error": "Your storage is full"}
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER, "orgs": []}
        if path == "/api/validate-yaml":
            return 200, {}
        if path.startswith("/api/repos/"):
            name = "{organization}/{name}".format(**(given := json.loads(body)))
            if method == "DELETE":
                del self.repositories[name]
            else:
                private = given.get("private") or given.get("visibility") == "private"
                self.repositories[name] = {"private": private, "files": {".gitattributes": b""}}
            return 200, {"url": f"{self.address}/{name}"}
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/[^/]+/?(.*))?", path)
        if not match or match[1] not in self.repositories:
            return MISSING
        return self.of_repository(*match.groups(), body)

    def of_repository(self, name, action, rest, body):
        repository = self.repositories[name]
        files, commit = repository["files"], hashlib.sha1(repr(repository).encode()).hexdigest()
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
        if action == "info":  # Git LFS asks where to put the large files.
            upload = {"actions": {"upload": {"href": f"{self.address}/blobs/new"}}}
            return 200, {"objects": [blob | upload for blob in json.loads(body)["objects"]]}
        if action == "commit":
            for key, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines()[1:])):
                if key == "deletedFile":
                    del files[value["path"]]
                else:
                    files[value["path"]] = (
                        base64.b64decode(value["content"]) if key == "file" else self.blobs[value["oid"]]
                    )
            return 200, {"commitUrl": f"{self.address}/{name}/commit/{commit}", "commitOid": commit}
        if action == "tree":
            return 200, [
                {"type": "file", "path": path, "size": len(files[path]), "oid": _oid(files[path])} for path in files
            ]
        if action == "resolve":
            return 200, files[rest], {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[rest])}"'}
        siblings = [{"rfilename": path} for path in files]
        return 200, {"id": name, "sha": commit, "private": repository["private"], "siblings": siblings}


def _oid(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), unquote(urlsplit(self.path).path)
        status, content, *headers = self.server.answer(self.command, path, body, self.headers.get("Authorization"))
        kind = "application/octet-stream" if isinstance(content, bytes) else "application/json"
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": kind, **dict(*headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        (thread := threading.Thread(target=hub.serve_forever, args=(0.02,))).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
