"""A scripted stand-in for `factual_dpo.train` and the later stages. It keeps their contract, and starts in 0.1 s.

The file `script` in a run's folder says what to do: `fail`, `crash`, `die`, or `hold` (step until the script changes).
Each call is noted in the sweep's `events.jsonl`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.runs.folders import STOPPED_EXIT_CODE, Progress, RunFolder
from factual_dpo.storage import locked, write_json


def note(sweep_dir, event, name="", **details):
    row = {"event": event, "name": name, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "pid": os.getpid(), **details}
    with (Path(sweep_dir) / "events.jsonl").open("a") as stream:
        stream.write(json.dumps(row) + "\n")


def train(folder, sweep_dir, name):
    def script():
        file = folder.path / "script"
        return file.read_text() if file.exists() else ""

    terminated = []
    signal.signal(signal.SIGTERM, signal.SIG_DFL if script() == "hold deaf" else lambda *_: terminated.append(True))
    step = folder.progress().step
    with locked(folder.path):
        note(sweep_dir, "start", name, step=step, offline=os.environ.get("HF_HUB_OFFLINE"))
        if script() == "fail":
            folder.record(Progress("failed", step, 1000, error="the loss is NaN"))
            return 1
        if script() == "crash":
            raise RuntimeError("a library broke")
        while True:
            step += 1
            folder.record(Progress("running", step, 1000, seconds_left=90))
            if script() == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.1)
            if (terminated or folder.stop_file.exists()) and script() != "hold deaf":
                folder.record(Progress("stopped", step, 1000))
                return STOPPED_EXIT_CODE
            if not script().startswith("hold"):
                note(sweep_dir, "end", name)
                write_json(folder.summary_file, {"steps": step})
                return 0


def main(arguments):
    if arguments[0] != "--config":
        stage, sweep_dir, *rest = arguments
        note(sweep_dir, stage, " ".join(rest))
        return int((Path(sweep_dir) / f"fail-{stage}").exists())
    folder = RunFolder(read_yaml(arguments[1])["output_dir"])
    sweep_dir = folder.path.parents[2]
    name = str(folder.path.relative_to(sweep_dir))
    if "--reference_only" in arguments:
        note(sweep_dir, "reference", name)
        return int((sweep_dir / "fail-reference").exists())
    return train(folder, sweep_dir, name)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
