"""The start and the end of one attempt at a run, as its supervisor records them.

A batch script records the end with `python -m factual_dpo.sweep.attempts RUN_DIR EXIT_CODE`.
"""

import os
import re
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from factual_dpo.errors import NewerFormatError, UserError
from factual_dpo.runs.folders import Progress, RunFolder

_LOG_TAIL_BYTES = 65536
_ERROR_LINE = re.compile(r"\w*(?:error|exception): \S", re.IGNORECASE)
_ATTEMPT_MARK = "--- attempt"  # batch scripts write it too


def read_progress(folder: RunFolder) -> Progress:
    """A torn progress file costs a step count, not the sweep."""
    try:
        return folder.progress()
    except NewerFormatError:
        raise
    except UserError as error:
        return Progress("finished") if folder.finished else Progress("failed", error=str(error))


def begin_attempt(folder: RunFolder) -> None:
    """Forget how the last attempt ended, so that its stop request and its error are not taken for this one's."""
    folder.stop_file.unlink(missing_ok=True)
    fresh = replace(read_progress(folder), status="pending", error=None, seconds_left=None, updated=time.time())
    folder.record(fresh)
    try:
        with folder.log_file.open("a", encoding="utf-8") as log:
            log.write(f"{_ATTEMPT_MARK} of {time.strftime('%Y-%m-%d %H:%M:%S')}\n")
    except OSError as error:
        folder.record(replace(fresh, status="failed", error=f"{folder.log_file}: {error.strerror}"))
        raise


def end_attempt(folder: RunFolder, exit_code: int) -> Progress:
    """Record an end that the run could not record itself: a crash on import, a kill, a failed set-up line."""
    progress = read_progress(folder)
    if progress.status in ("finished", "running", "stopped") or (progress.status == "failed" and progress.error):
        return progress
    if folder.stop_file.exists() and exit_code != 1:  # asked to stop, and ended before it could save
        ended = replace(progress, status="stopped", error=None)
    else:
        ended = replace(progress, status="failed", error=describe_exit(exit_code, folder.log_file))
    ended = replace(ended, seconds_left=None, updated=time.time())
    folder.record(ended)
    return ended


def describe_exit(exit_code: int, log_file: Path) -> str:
    number = -exit_code if exit_code < 0 else exit_code - 128  # Python's and the shell's way to say "by a signal"
    if number == signal.SIGKILL:
        return "killed by SIGKILL, which often means that the machine or the job ran out of memory"
    if number in signal.valid_signals():
        return f"ended by signal {number} ({signal.strsignal(number)})"
    last_words = _last_words(log_file)
    return f"exit code {exit_code}: {last_words}" if last_words else f"exit code {exit_code}"


def _last_words(log_file: Path) -> str:
    """The last attempt's last line that names an error, or else its last line."""
    if not log_file.is_file():
        return ""
    with log_file.open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    marks = [number for number, line in enumerate(lines) if line.startswith(_ATTEMPT_MARK)]
    lines = lines[marks[-1] + 1 :] if marks else lines
    # A launcher ends with a table whose last rows say how the first rank died.
    telling = [line for line in lines if _ERROR_LINE.search(line)] or [line for line in lines if "exitcode" in line]
    return (telling or lines or [""])[-1][:300]


if __name__ == "__main__":
    end_attempt(RunFolder(sys.argv[1]), int(sys.argv[2]))
