import resource
from contextlib import contextmanager

import pytest

from factual_dpo.errors import UserError
from factual_dpo.storage import append_records, atomic, read_records, write_text


@contextmanager
def room_for(size):
    """A disk that is full once a file has `size` bytes: the kernel cuts the write short, and fails the next."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_names_the_file_and_leaves_the_old_one(tmp_path):
    write_text(tmp_path / "result.txt", "old")
    with pytest.raises(UserError, match=r"Cannot write .*result\.txt"), room_for(100):
        write_text(tmp_path / "result.txt", "new" * 100)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"result.txt": "old"}


def test_a_journal_goes_on_after_a_failed_write(tmp_path):
    journal = tmp_path / "journal.jsonl"
    append_records(journal, [{"row": 1}])
    with pytest.raises(UserError, match=r"Cannot write .*journal\.jsonl"), room_for(100):
        append_records(journal, [{"row": "2" * 100}])
    append_records(journal, [{"row": 3}])
    assert [record["row"] for record in read_records(journal)] == [1, 3]


def test_other_errors_pass_as_they_are(tmp_path):
    with pytest.raises(ZeroDivisionError), atomic(tmp_path / "result.txt"):
        _ = 1 / 0
