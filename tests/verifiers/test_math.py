from concurrent.futures import ThreadPoolExecutor

import pytest

from factual_dpo.verifiers.reference import matches_math


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        (r"So $\boxed{\frac{1}{2}}$.", "0.5", True),
        (r"\boxed{2}", r"2\sqrt{2}", False),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        (r"\boxed{3}, no: \boxed{4}", "4", True),
        (r"\boxed{3}, no: \boxed{4}", "3", False),
        (r"I tried 4, but it is \boxed{5}", "4", False),
        ("I tried 4.\nI give up.", "4", False),
        ("3 + 1\nThe answer is 4.", "4", True),
        (r"\boxed{\{1, 2\}} and \boxed{7", r"$\{2, 1\}$", True),
        ("", "4", False),
    ],
)
def test_only_the_final_answer_counts(response, gold, expected):
    assert matches_math(response, gold) is expected


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(matches_math, r"\boxed{12}", "12").result()
