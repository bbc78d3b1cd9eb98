"""Just enough of W&B's server and of the Hub, on loopback, for their real clients."""

import gzip
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Handler(BaseHTTPRequestHandler):
    def reply(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def _serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Wandb(_Handler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.server.refusing:
            self.reply({"errors": [{"message": "the mock refuses this key"}]}, 401)
        elif self.path.endswith("/file_stream"):
            chunk = request.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
            rows = dict(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
            self.server.history.setdefault(self.path.split("/")[-2], {}).update(rows)  # a line's offset is its key
            self.reply({})
        else:
            self.reply({"data": self.answer(request["query"], request.get("variables") or {})})

    def answer(self, query, variables):
        project = {"id": "1", "name": "facts", "entity": {"id": "1", "name": "lab"}}
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": {"id": "1", "name": variables.get("name"), "project": project}}}
        if "RunResumeStatus" in query:
            rows = self.server.history.get(variables["name"])
            if not rows:
                return {"model": project | {"bucket": None}}
            last = json.dumps(rows[max(rows)])
            counts = {"historyLineCount": len(rows), "logLineCount": 0, "eventsLineCount": 0}
            tails = {"historyTail": json.dumps([last]), "eventsTail": "[]", "summaryMetrics": last, "config": "{}"}
            return {
                "model": project
                | {"bucket": {"id": "1", "name": variables["name"], "wandbConfig": '{"t": 1}', **counts, **tails}}
            }
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.server.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "lab", "username": "lab"}, "serverInfo": {"features": []}}

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.reply({})


def mock_wandb():
    """`.history[run_id]` holds the rows it was sent, by line."""
    return _serving(_Wandb, history={}, refusing=False)


class _Hub(_Handler):
    def do_GET(self):
        commit, path = "a" * 40, self.path.partition("?")[0]
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        headers = {"X-Repo-Commit": commit}
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name in files:
            self.reply(files[name], headers=headers | {"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'})
        elif name or path.endswith("additional_chat_templates"):
            self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path:
            self.reply(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
            )
        else:
            self.reply({"id": "lab/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET


def mock_hub(model_folder):
    """Serves that folder under any model id."""
    return _serving(_Hub, folder=Path(model_folder))
