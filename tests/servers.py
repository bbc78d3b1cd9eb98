"""A real chat server on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener


@contextmanager
def transformers_serve(model, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]
    url, quiet = f"http://127.0.0.1:{port}", os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with log.open("w") as stream:
        server = subprocess.Popen(command, stdout=stream, stderr=stream, env=quiet)
    try:
        while not is_up(f"{url}/health"):
            assert server.poll() is None, log.read_text()
            time.sleep(0.5)
        yield f"{url}/v1"
    finally:
        server.kill()
        server.wait()


def is_up(url):
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False
