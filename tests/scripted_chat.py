"""An OpenAI-compatible server on loopback that replies from a script."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from factual_dpo.models.replies import Prompt, Sampling


@contextmanager
def scripted_chat(script):
    """`script(request)` returns a reply's text, an HTTP status, or a (status, body) pair. Yields (URL, requests)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            request |= {} if self.path.endswith("/chat/completions") else {"path": self.path}
            requests.append(request | {"authorization": self.headers["Authorization"]})
            status, body = _response(script(request), self.headers["Authorization"])
            with suppress(OSError):  # the client gave up, or was killed
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("retry-after-ms", "1")
                self.end_headers()
                for piece in body if isinstance(body, Iterator) else [body]:
                    self.wfile.write(piece if isinstance(piece, bytes) else json.dumps(piece).encode())

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64  # beyond the usual 5, a connection waits a second

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"index": 0, "message": {"content": text}, "finish_reason": finish_reason}]}


def replies_to(chat, questions, max_tokens):
    prompts = [Prompt([{"role": "user", "content": question}]) for question in questions]
    return [only.text for (only,) in chat.sample(prompts, Sampling(max_tokens))]


def reasoning_model(verdict):
    """A script that refuses what OpenAI's reasoning models refuse, and thinks for 2,000 tokens before its verdict."""

    def script(request):
        for name in ("max_tokens", "temperature"):
            if request.get(name, 1) != 1:
                return 400, {"error": {"message": "", "param": name, "code": "unsupported_value"}}
        return verdict(request) if request["max_completion_tokens"] > 2000 else completion("", "length")

    return script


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
