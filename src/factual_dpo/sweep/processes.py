"""Child processes that the sweep alone signals, and the signals that the sweep itself gets."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1


def start(command: list[str], environment: Mapping[str, str], log_file: Path | None) -> subprocess.Popen[bytes]:
    """Start a child in a session of its own: a launcher that saw Ctrl-C would kill its ranks before they had saved."""
    with ExitStack() as files:
        log = files.enter_context(log_file.open("ab")) if log_file else None
        return subprocess.Popen(
            command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=_stop_with_parent(),
        )


def _stop_with_parent() -> Callable[[], object] | None:
    """On Linux a child gets SIGTERM when the sweep is killed, so that no orphan keeps a GPU."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def send(process: subprocess.Popen[bytes], number: int) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def end(process: subprocess.Popen[bytes], grace_seconds: float = 2) -> None:
    """SIGTERM first, since only a launcher can reach its ranks, which have sessions of their own."""
    send(process, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(grace_seconds)
    send(process, signal.SIGKILL)
    process.wait()


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect the requests to stop, in place of dying of them."""
    received: list[int] = []
    watched = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {
        number: signal.signal(number, lambda number, _frame: received.append(number))
        for number in watched
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup stays nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
