"""An OpenAI-compatible server on loopback that replies from a script."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def scripted_chat(script):
    """`script(request)` returns a reply's text, an HTTP status, or a (status, body) pair. Yields (URL, requests)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request | {"authorization": self.headers["Authorization"]})
            status, body = _response(script(request), self.headers["Authorization"])
            with suppress(OSError):  # the client gave up, or was killed
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("retry-after-ms", "1")
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"index": 0, "message": {"content": text}, "finish_reason": finish_reason}]}


def data_of(request):
    return json.loads(request["messages"][-1]["content"])


def rate_as_written(request):
    """The answer "7 apples" gets a 7, and one that starts with no number gets nonsense."""
    first = data_of(request)["answer"].split()[0]
    return f'{{"score": {first}}}' if first.isdigit() else "I would rather not say."


def judge_at(url, **settings):
    return {"kind": "judge", "model": "judge", "base_url": url, "retries": 0} | settings


def _response(reply, authorization):
    if isinstance(reply, int):  # real servers quote the key in their errors
        return reply, {"error": {"message": f"Bad news for {authorization}"}}
    return reply if isinstance(reply, tuple) else completion(reply)
