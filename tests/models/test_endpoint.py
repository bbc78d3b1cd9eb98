import socket
import threading

import pytest

from factual_dpo.errors import UserError
from factual_dpo.models.chat import open_chat
from factual_dpo.models.endpoint import MAX_FAILURES_IN_A_ROW
from tests.scripted_chat import scripted_chat


def ask(url, count=1, **options):
    conversations = [[{"role": "user", "content": str(number)}] for number in range(count)]
    return open_chat("model", base_url=url, **options).complete(conversations, max_tokens=9)


def test_calls_run_side_by_side_and_replies_keep_their_order():
    together = threading.Barrier(4, timeout=30)

    def script(request):
        together.wait()
        return request["messages"][0]["content"]

    with scripted_chat(script) as (url, _):
        assert ask(url, 8, concurrency=4, retries=0) == list("01234567")


def test_a_429_is_retried():
    replies = iter([429, 429, "at last"])
    with scripted_chat(lambda _: next(replies)) as (url, requests):
        assert ask(url) == ["at last"]
    assert len(requests) == 3


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"null", {"choices": []}, {"choices": [{}]}, {"error": "no"}])
def test_a_body_that_is_no_completion_is_a_failed_call(body):
    with scripted_chat(lambda _: (200, body)) as (url, _):
        assert ask(url) == [None]


def test_a_damaged_cache_entry_is_asked_again(private_cache):
    with scripted_chat(lambda _: "fine") as (url, requests):
        ask(url, 2)
        next(private_cache.rglob("*.json")).write_text('{"te')
        assert ask(url, 2) == ["fine", "fine"]
    assert len(requests) == 3


def test_a_server_that_wants_max_completion_tokens_gets_it():
    refusal = 400, {"error": {"message": "", "param": "max_tokens", "code": "unsupported_parameter"}}
    with scripted_chat(lambda request: refusal if "max_tokens" in request else "fine") as (url, requests):
        assert ask(url, 2, concurrency=1) == ["fine", "fine"]
    assert [request.get("max_completion_tokens") for request in requests] == [None, 9, 9]


@pytest.mark.parametrize(("status", "words"), [(401, "OPENAI_API_KEY"), (404, "does not know"), (500, "in a row")])
def test_a_hopeless_endpoint_stops_the_job_without_showing_the_key(status, words, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    with scripted_chat(lambda _: status) as (url, requests), pytest.raises(UserError, match=words) as refusal:
        ask(url, 500, retries=0, concurrency=1)
    assert "sk-made-up" not in str(refusal.value)
    assert len(requests) < 2 * MAX_FAILURES_IN_A_ROW


def test_an_unreachable_endpoint_is_named():
    with socket.socket() as ours, pytest.raises(UserError, match="Cannot reach"):
        ours.bind(("127.0.0.1", 0))  # held, and not listening
        ask(f"http://127.0.0.1:{ours.getsockname()[1]}/v1", retries=0)


@pytest.mark.parametrize("url", ["http://me:hush@127.0.0.1/v1", "http://127.0.0.1/v1?key=hush", "127.0.0.1:8000"])
def test_a_url_with_a_secret_or_without_a_scheme_is_refused(url):
    with pytest.raises(UserError, match="base_url") as refusal:
        open_chat("model", base_url=url)
    assert "hush" not in str(refusal.value)
