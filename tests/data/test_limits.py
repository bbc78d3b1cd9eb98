import gzip
import subprocess
import sys

import pytest

from tests.data.test_yaml_files import BOMB

CAPPED_READER = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (400_000_000, 400_000_000))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from factual_dpo.data.tables import read_rows
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
for name in sys.argv[1:]:
    try:
        (read_yaml if name.endswith(".yaml") else read_rows)(name)
    except UserError as error:
        print(error)
"""


def gigabyte(opening, unit):
    """Gzip members may simply follow one another."""
    return gzip.compress(opening) + gzip.compress(unit * (1_000_000 // len(unit))) * 1000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_input_far_past_the_limits_is_refused_within_400_mb_and_ten_seconds(tmp_path):
    files = {
        "string.jsonl.gz": gigabyte(b'{"a": "', b"x"),
        "list.jsonl.gz": gigabyte(b'{"a": [', b"1,"),
        "nested.jsonl.gz": gigabyte(b'{"a": ', b"["),
        "line.csv.gz": gigabyte(b"prompt\n", b"x"),
        "cells.csv.gz": gigabyte(b"prompt,chosen\n", b'"some text\nmore text",'),
        "header.csv": b"prompt," + b",".join(b"c%d" % n for n in range(100_000)) + b"\n1\n",
        "aliases.yaml": BOMB.encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    done = subprocess.run([sys.executable, "-c", CAPPED_READER, *files], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, message in zip(files, done.stdout.splitlines(), strict=True):
        assert message.startswith(name)
        assert "than the limit" in message
