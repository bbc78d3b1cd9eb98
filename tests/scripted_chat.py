"""An OpenAI-compatible server on loopback that replies from a script."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from factual_dpo.models.replies import Prompt, Sampling

FAILING = {"unsupported", "contradicted"}
SUPPORT_OF_RATING = ["contradicted", *["unsupported"] * 4, *["stretched"] * 2, *["implied"] * 2]
SUPPORT_OF_RATING += ["stated"] * 2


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


def reasoning_model(conclude):
    """A script that refuses what OpenAI's reasoning models refuse, and thinks for 2,000 tokens before its verdict."""

    def script(request):
        for name in ("max_tokens", "temperature"):
            if request.get(name, 1) != 1:
                return 400, {"error": {"message": "", "param": name, "code": "unsupported_value"}}
        return conclude(request) if request["max_completion_tokens"] > 2000 else completion("", "length")

    return script


def data_of(request):
    return json.loads(request["messages"][-1]["content"])


def sentences_of(request):
    """Of the answer that a judge is asked about. The call for a question's key points has none."""
    return [each["text"] for each in data_of(request).get("sentences", [])]


def verdict(*grades, **fields):
    """A judge's reply. Each sentence's grade is "decline", "neither" or a claim's support, such as "stated"."""
    sentences = [
        {"number": number, "kind": grade, "reason": None, "support": None, "wrong_citation": False}
        | ({} if grade in ("decline", "neither") else {"kind": "claim", "support": grade})
        | ({"reason": f"It is {grade}."} if grade in FAILING else {})
        for number, grade in enumerate(grades, 1)
    ]
    declined = "decline" in grades and set(grades) <= {"decline", "neither"}
    usual = {"answerable": True, "declined": declined, "key_points_stated": [], "score": 10}
    return json.dumps({"sentences": sentences} | usual | ({"score": 2} if FAILING & set(grades) else {}) | fields)


def expectation(*key_points):
    """A judge's reply about a question. Without key points, the sources do not answer it."""
    right_answer = " ".join(key_points) or None
    return json.dumps({"answerable": bool(key_points), "key_points": key_points, "right_answer": right_answer})


def judging(of_answer, of_question=lambda _: expectation("A point."), to_replace=lambda _: "I only judge."):
    """A script for a judge's kinds of call. The last is for corrections and declines."""

    def script(request):
        if "to_replace" in data_of(request):
            return to_replace(request)
        return (of_answer if sentences_of(request) else of_question)(request)

    return script


def replacing(rewrite):
    """For `to_replace`. `rewrite(sentence, data)` is what takes a false sentence's place, or the stock decline's."""

    def script(request):
        data, sentences = data_of(request), sentences_of(request)
        numbers = [each["number"] for each in data["to_replace"]]
        return json.dumps({"replacements": [{"number": n, "text": rewrite(sentences[n - 1], data)} for n in numbers]})

    return script


def by_sentence(grade, **more):
    """A judge whose `grade` is a function of a sentence's text."""
    return judging(lambda request: verdict(*map(grade, sentences_of(request))), **more)


@judging
def rate_as_written(request):
    """The answer "7 apples" gets a 7 and the support for it, and one that starts with no number gets nonsense."""
    sentences = sentences_of(request)
    if not (first := sentences[0].split()[0]).isdigit():
        return "I would rather not say."
    return verdict(*[SUPPORT_OF_RATING[int(first)]] * len(sentences), score=int(first))


def judge_at(url, **settings):
    return {"kind": "judge", "model": "judge", "base_url": url, "retries": 0} | settings


def _response(reply, authorization):
    if isinstance(reply, int):  # real servers quote the key in their errors
        return reply, {"error": {"message": f"Bad news for {authorization}"}}
    return reply if isinstance(reply, tuple) else completion(reply)
