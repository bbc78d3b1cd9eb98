import signal
import socket
import threading
import time

import pytest

from factual_dpo.errors import UserError
from factual_dpo.models.endpoint import MAX_FAILURES_IN_A_ROW, MAX_REFUSALS_BEFORE_A_REPLY
from factual_dpo.models.replies import Prompt, Sampling
from tests.parts import open_chat
from tests.scripted_chat import completion, replies_to, scripted_chat


def ask(url, count=1, **options):
    return replies_to(open_chat("model", base_url=url, **options), map(str, range(count)), 9)


def number_in(request):
    return int(request["messages"][0]["content"])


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


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"[]",
        b"null",
        {"choices": []},
        {"choices": [{}]},
        {"error": "no"},
        {"choices": {"0": {}}},
        pytest.param(b"[" * 10**5, id="deep"),
    ],
)
def test_a_body_that_is_no_completion_is_a_failed_call(body):
    with scripted_chat(lambda _: (200, body)) as (url, _):
        assert ask(url) == [None]


def test_a_damaged_cache_entry_is_asked_again(private_cache):
    with scripted_chat(lambda _: "fine") as (url, requests):
        ask(url, 2)
        (journal,) = private_cache.rglob("*.jsonl")
        journal.write_text('{"te\n' + journal.read_text().partition("\n")[2])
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


@pytest.mark.parametrize(
    "failure",
    [
        *(completion("The capital of Fra", why) for why in ("abort", "error", "content_filter", "tool_calls", "new")),
        completion("Paris \ud83d"),
        completion(" "),
    ],
)
def test_a_failed_call_is_no_reply_and_is_not_cached(failure):
    replies = iter([failure, "Paris"])
    with scripted_chat(lambda _: next(replies)) as (url, _):
        assert ask(url) + ask(url) == [None, "Paris"]


def test_a_reply_in_parts_is_its_text():
    parts = [{"type": "thinking", "thinking": "Rome?"}, {"type": "text", "text": "Paris"}]
    with scripted_chat(lambda _: completion(parts)) as (url, _):
        assert ask(url) == ["Paris"]


@pytest.mark.parametrize("status", [400, 403, 500])
def test_prompts_that_always_fail_stop_no_rerun(status):
    count = 2 * (MAX_FAILURES_IN_A_ROW + 5)
    with scripted_chat(lambda request: status if number_in(request) % 2 else "fine") as (url, requests):
        for _ in range(2):
            assert ask(url, count, retries=0) == ["fine", None] * (count // 2)
    assert len(requests) == count * 1.5


def test_refused_prompts_may_come_first_but_a_refused_setting_stops_the_job():
    with scripted_chat(lambda request: 400 if number_in(request) < 40 else "fine") as (url, _):
        assert ask(url, 41, concurrency=1) == [None] * 40 + ["fine"]
    with scripted_chat(lambda _: 400) as (url, requests), pytest.raises(UserError, match=r"in a row.*HTTP 400"):
        ask(url, 1000)
    assert len(requests) < MAX_REFUSALS_BEFORE_A_REPLY + 10


def test_the_same_command_gets_past_a_run_of_bad_prompts_as_advised():
    with scripted_chat(lambda request: 500 if number_in(request) < 30 else "fine") as (url, _):
        with pytest.raises(UserError, match="run the same command again"):
            ask(url, 31, retries=0, concurrency=1)
        assert ask(url, 31, retries=0, concurrency=1) == [None] * 30 + ["fine"]


def test_the_time_out_is_for_the_whole_call_and_is_retried():
    def blanks():
        for _ in range(600):
            time.sleep(0.05)
            yield b" "

    with scripted_chat(lambda _: (200, blanks())) as (url, requests):
        start = time.monotonic()
        assert ask(url, timeout=0.5, retries=1) == [None]
        assert time.monotonic() - start < 15 and len(requests) == 2


def test_ctrl_c_ends_calls_to_a_silent_server_and_keeps_the_replies():
    released = threading.Event()

    def script(request):
        if number_in(request) == 1 and not released.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            released.wait(30)
        return "fine"

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with scripted_chat(script) as (url, requests):
            start = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                ask(url, 3, concurrency=1)
            assert time.monotonic() - start < 15
            released.set()
            assert ask(url, 3, concurrency=1) == ["fine"] * 3
    finally:
        signal.signal(signal.SIGINT, before)
    assert list(map(number_in, requests)) == [0, 1, 1, 2]


def test_it_works_inside_a_notebooks_event_loop():
    import asyncio

    async def cell(url):
        return ask(url)

    with scripted_chat(lambda _: "fine") as (url, _):
        assert asyncio.run(cell(url)) == ["fine"]


def test_a_tool_call_in_the_prompt_is_sent_in_openais_spelling():
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "14:05"}]
    with scripted_chat(lambda _: "fine") as (url, requests):
        open_chat("model", base_url=url).sample([Prompt(turns, {"tools": [{"name": "tide"}]})], Sampling(9))
    assert requests[0]["messages"][0]["tool_calls"][0]["function"]["arguments"] == '{"port": "Brest"}'
    assert requests[0]["tools"] == [{"type": "function", "function": {"name": "tide"}}]


def test_a_reply_that_format_1_paid_for_is_found(private_cache):
    from factual_dpo.store import content_key

    with scripted_chat(lambda _: "new") as (url, _):
        request = {"conversation": [{"role": "user", "content": "0"}], "sample": 0}
        key = content_key(content_key(url, "model"), request, 9, 0.0, 0)
        (folder := private_cache / "replies" / content_key(url, "model")).mkdir(parents=True)
        (folder / "a.jsonl").write_text(f'{{"format_version": 1, "text": "old", "finished": true, "key": "{key}"}}\n')
        assert ask(url) + ask(url, extra_body={"top_k": 1}) + ask(url, cache_tag="b") == ["old", "new", "new"]
