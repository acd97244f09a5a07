"""A Hugging Face Hub of one repository on loopback, which records what is asked of it."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/name"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # the files' contents, by commit and name
        self.branches = {}
        self.requests = []
        self.downloads = []
        self.status = None  # the answer to every request, if set
        self.failures = []  # the answers to the next requests; None drops the connection
        self.token = None
        self.on_download = lambda name, content: content  # may give other bytes, or None to deny the file
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, branch="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = self.branches[branch] = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[commit] = files
        return commit

    def take_downloads(self):
        names, self.downloads = sorted(self.downloads), []
        return names

    def count_listings(self):
        return sum(path.startswith("/api/") and "/tree/" not in path for path in self.requests)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.status:
            return self._answer(hub.status)
        if hub.failures:
            return (status := hub.failures.pop(0)) and self._answer(status)
        route = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not route or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = map(unquote, route.groups(""))
        commit = hub.branches.get(revision or "main", revision)
        if (files := hub.commits.get(commit)) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})

        if kind == "resolve":
            if (content := files.get(name)) is None:
                return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
            if self.command == "GET":
                hub.downloads.append(name)
                content = hub.on_download(name, content)
            return self._answer(403) if content is None else self._answer(200, headers, content)
        if kind == "tree":
            if revision in hub.commits:  # Some mirrors list trees only by branch.
                return self._answer(404)
            paths = [path for path in files if path.startswith(name)]
            listing = [{"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40} for path in paths]
        else:
            listing = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self._answer(200, {"Content-Type": "application/json"}, json.dumps(listing).encode())

    do_HEAD = do_GET

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in dict(headers, **{"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
