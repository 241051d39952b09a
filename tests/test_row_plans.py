"""The host's side of packing, on random batches, beside plain loops that do the same."""

import random

import numpy as np
import pytest

from shardir.backend.rows import packing, sets
from shardir.backend.rows.balancing import Work, balance
from shardir.backend.rows.prefixes import prefixes
from tests.ragged import ragged

SHAPE = EXAMPLES, LENGTH = 9, 10
each_seed = pytest.mark.parametrize("seed", range(20))


@each_seed
def test_reach_has_the_queries_and_just_the_keys_that_they_see(seed):
    rng = np.random.default_rng(seed)
    queries, visible = rng.random(SHAPE) < 0.15, rng.random(SHAPE) < 0.8
    documents = (rng.random(SHAPE) < 0.3).cumsum(1)
    is_causal, places = bool(seed % 2), np.arange(LENGTH)
    sees = visible[:, None] & (documents[:, :, None] == documents[:, None])
    sees &= (places <= places[:, None]) | (not is_causal)
    starts = sets.documents(SHAPE, documents, documents)
    flags = dict(is_self=True, is_causal=is_causal, is_finite=False)
    expected = queries | (sees & queries[:, :, None]).any(1)
    assert (sets.reach(SHAPE, queries, visible, starts, **flags) == expected).all()


def dealt(needed, table, parts, moves="freely"):
    args = dict(costs=[1], pair_costs=[0], other_cost=0, shared=[True], unit="example")
    part, work = balance((len(needed), 1), needed, table, parts=parts, moves=moves, **args)
    return part, Work(*work)


@each_seed
def test_a_packed_query_sees_its_own_prefix_and_nothing_else(seed):
    ids, mask, _ = (each.numpy() for each in ragged(random.Random(seed), *SHAPE, 50))
    needed, parts = mask == 1, 1 + seed % 4
    table = prefixes(SHAPE, needed, np.zeros((EXAMPLES, 1), bool), ids, mask, is_causal=True)
    part, _ = dealt(needed, table, parts)
    source, slots, sizes = packing.pack(parts, needed, part, table, multiple_of=2, least=2)
    tree, key_tree, first, last = packing.branches(source.shape, source, part, table, needed)
    assert (sizes % 2 == 0).all() and ((source >= 0).sum(1) <= sizes).all()
    for example, position in zip(*needed.nonzero(), strict=True):
        at, slot = part[example, 0], slots[example, position]
        sees = (key_tree[at] == tree[at, slot]) & (last[at] >= first[at, slot])
        seen = source[at, : slot + 1][sees[: slot + 1]]
        before = needed[example, : position + 1]
        assert ids.ravel()[seen].tolist() == ids[example, : position + 1][before].tolist()


def with_prompts(prompt, answers):
    """Examples of these lengths of answers, all after one prompt."""
    ids = np.arange(len(answers))[:, None] * (np.arange(prompt + max(answers)) >= prompt)
    needed = np.arange(ids.shape[1]) < prompt + np.array(answers)[:, None]
    alone = np.zeros((len(ids), 1), bool)
    return needed, prefixes(ids.shape, needed, alone, ids, is_causal=True)


def test_a_prompt_is_computed_twice_only_so_that_no_part_waits():
    _, work = dealt(*with_prompts(40, [10] * 8), parts=2)
    assert (work.packed, work.packed_busiest) == (160, 80)
    _, work = dealt(*with_prompts(40, [10] * 8), parts=1)
    assert work.packed == 120


@each_seed
def test_many_examples_are_dealt_within_a_few_percent(seed):
    lengths = np.random.default_rng(seed).lognormal(4, 0.7, 64).astype(int).clip(1, 256)
    _, work = dealt(*with_prompts(0, lengths.tolist()), parts=8)
    assert work.packed_busiest <= 1.03 * lengths.sum() / 8


def test_under_a_limit_no_part_gets_more_examples_than_its_share():
    needed, table = with_prompts(0, [30, 2, 2, 2])
    assert np.bincount(dealt(needed, table, 2)[0][:, 0]).max() == 3
    assert np.bincount(dealt(needed, table, 2, "within_bounds")[0][:, 0]).max() == 2
