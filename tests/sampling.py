"""Chooses which cases of a test with the mark `sampled` run by default. The rest get `slow`.

    @pytest.mark.sampled                      # each value of each parameter occurs at least once
    @pytest.mark.sampled(count=3)             # three cases, for a sweep whose cases are alike
    @pytest.mark.sampled(keep=["dp2-llama"])  # these ids run in any case, and count as occurring

The choice is seeded by the test's name, so it is the same in every run.
"""

import random
from collections import defaultdict

import pytest


def mark_unsampled_as_slow(items):
    cases_of = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            cases_of[item.function].append(item)
    for cases in cases_of.values():
        sample = _sample(cases, **cases[0].get_closest_marker("sampled").kwargs)
        for case in set(cases) - set(sample):
            case.add_marker(pytest.mark.slow)


def _sample(cases, count=None, keep=()):
    """Adds the case with the most values that are still missing, until there are enough."""
    sample = [case for case in cases if case.callspec.id in keep]
    others = [case for case in cases if case not in sample]
    random.Random(cases[0].originalname).shuffle(others)
    missing = set().union(*map(_values, cases)).difference(*map(_values, sample))
    while others and (missing if count is None else len(sample) < count):
        best = max(others, key=lambda case: len(_values(case) & missing))
        others.remove(best)
        sample.append(best)
        missing -= _values(best)
    return sample


def _values(case):
    return {(name, repr(value)) for name, value in case.callspec.params.items()}
