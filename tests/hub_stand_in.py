"""A local server that answers for one data set, and takes uploads of models, as the Hugging Face Hub does."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "org/set"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, hub = urlsplit(self.path), self.server
        route = re.fullmatch(rf"/(?:api/)?datasets/{NAME}(?:/([\w-]+)/([^/]+)(?:/(.*))?)?", url.path)
        if not route:
            return self.reply(404, {}, {"X-Error-Code": "RepoNotFound"})
        verb, revision, path = route[1], route[2] or "main", unquote(route[3] or "")
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self.reply(404, {}, {"X-Error-Code": "RevisionNotFound"})
        files, found = hub.commits[commit], {"X-Repo-Commit": commit}
        entries = {name: {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()}
        entries |= {name: {"type": "directory", "path": name, "oid": "0"} for name in map(parent, files) if name}
        if verb in (None, "revision"):
            self.reply(200, {"id": NAME, "sha": commit})
        elif verb == "paths-info":
            body = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.reply(200, [entries[name] for name in body["paths"] if name in entries])
        elif verb == "tree" and (not path or entries.get(path, {}).get("type") == "directory"):
            deep = "recursive=true" in url.query.lower()
            self.reply(200, [e for n, e in entries.items() if parent(n) == path or (deep and not path)])
        elif verb == "resolve" and path in files:
            self.reply(200, files[path], found | {"ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'})
        else:
            self.reply(404, {}, found | {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        if "/datasets/" in self.path:
            return self.do_GET()
        hub, data = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        body = [json.loads(line) for line in data.splitlines()]
        if self.path == "/api/repos/create":
            hub.models[name := f"{body[0]['organization']}/{body[0]['name']}"] = {"settings": body[0], "files": {}}
            self.reply(200, {"url": f"{hub.url}/{name}"})
        elif self.path == "/api/validate-yaml":
            self.reply(200, {})
        elif self.path.endswith("/preupload/main"):
            modes = [(file["path"], "lfs" if file["size"] > 2**22 else "regular") for file in body[0]["files"]]
            self.reply(200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes]})
        elif self.path.endswith("/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/large"}}}
            self.reply(200, {"objects": [each | upload for each in body[0]["objects"]]})
        elif name := re.fullmatch("/api/models/(.*)/commit/main", self.path):
            for file in (line["value"] for line in body if line["key"] != "header"):
                sent = hub.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                hub.models[name[1]]["files"][file["path"]] = sent
            self.reply(200, {"commitUrl": f"{hub.url}/{name[1]}/commit/0", "commitOid": "0"})
        else:
            self.reply(404, {})

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.large[hashlib.sha256(data).hexdigest()] = data
        self.reply(200, {})

    def reply(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def parent(name):
    return name.rpartition("/")[0]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.url = {}, {}, f"http://127.0.0.1:{self.server_port}"
        self.models, self.large = {}, {}

    def push(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {name: text.encode() for name, text in files.items()}
        return commit


@contextmanager
def serving_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
