import sys

import pytest

from factual_dpo import UserError, evaluate, score_file
from tests import tiny

JUDGE = {"kind": "judge", "model": "judge", "base_url": "http://127.0.0.1:9/v1"}


@pytest.mark.parametrize(
    ("module", "extra", "verifier"),
    [("openai", "label", JUDGE), ("math_verify", "label", "reference"), ("lm_eval", "eval", None)],
)
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, module, extra, verifier):
    monkeypatch.setitem(sys.modules, module, None)
    rows = [{"prompt": "What is 1 + 1?", "response": r"\boxed{2}", "answer": "2"}]
    with pytest.raises(UserError, match=rf"`{module}`.*pip install '\.\[{extra}\]'"):
        if verifier:
            score_file(tiny.write_jsonl(tmp_path / "answers.jsonl", rows), tmp_path / "out.jsonl", verifier=verifier)
        else:
            evaluate("some/model", output_dir=tmp_path)
