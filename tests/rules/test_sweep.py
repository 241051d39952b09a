"""A seeded sample of the sweep over PyTorch's own operator samples."""

import random
from collections import Counter

import pytest


def test_no_wrong_answer_and_nearly_all_ops_run():
    from tests.rules import (
        sweep,  # importing op_db takes seconds, which collecting other tests should not pay
    )

    outcomes = {
        name: sweep.check_op(name, count=1)
        for name in random.Random(0).sample(sorted(sweep.OPS), 40)
    }
    failed = {
        name: outcome
        for name, outcome in outcomes.items()
        if outcome.verdict in ("wrong", "crashed", "refused")
    }
    assert all(outcome.verdict == "refused" for outcome in failed.values()) and len(failed) <= 2, (
        failed
    )


@pytest.mark.parametrize(
    "count", [15, pytest.param(None, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_nearly_all_ops_take_a_dynamic_first_dim(count):
    from tests.rules import dynamic_sweep

    names = random.Random(0).sample(sorted(dynamic_sweep.OPS), count or len(dynamic_sweep.OPS))
    outcomes = {name: dynamic_sweep.check_op(name) for name in names}
    failed = {
        name: outcome
        for name, outcome in outcomes.items()
        if outcome.verdict in dynamic_sweep.VERDICTS[:-2]
    }
    verdicts = Counter(outcome.verdict for outcome in outcomes.values())
    passed = verdicts["right"] + verdicts["guarded"]
    assert not verdicts["wrong"] and passed >= 0.97 * (passed + len(failed)) > 0, failed
