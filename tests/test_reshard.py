"""Any layout to any layout, against plain indexing of the whole tensor."""

import random

import pytest
import torch

from shardir import Mesh
from shardir.backend.collectives import shards
from shardir.backend.collectives.packing import Packing
from shardir.comm.simulation.simulator import Simulator
from shardir.dialects.dist.notation import parse_layout
from shardir.passes.resharding import plan, traffic
from shardir.passes.resharding.pieces import pieces
from tests.reshard_cases import Case, cases_on, check_in, random_mesh

MESH = Mesh(a=2, b=4, pp=2)


def layout(text, shape=(16, 16), mesh=MESH):
    """`[a, _] @1` lies on pp = 1."""
    spelling, _, stage = text.partition(" @")
    return parse_layout(spelling, mesh, shape).on(mesh.slice_at("pp", int(stage)) if stage else ())


@pytest.mark.parametrize("first", range(0, 1200, 200))
def test_random_reshards_give_each_rank_its_shard(first):
    for seed in range(first, first + 200, 4):
        mesh = random_mesh(random.Random(seed))
        check_in(Simulator(mesh), cases_on(mesh, seed))


def test_cut_and_assemble_agree_with_plain_indexing():
    for case in map(Case, range(200)):
        ranks = range(case.mesh.size)
        case.check([shards.cut(case.whole, case.target, rank) for rank in ranks])
        assert torch.equal(
            shards.assemble(case.source, {rank: case.operand(rank) for rank in ranks}), case.whole
        )


@pytest.mark.parametrize(
    ("source", "target", "steps", "sent"),
    [
        ("[a, _]", "[(2:a, 8), _]", "", 0),
        ("[a, _]", "[a*b, _]", "slice", 0),
        ("[a, _]", "[_, b]", "slice all_gather", 32),
        ("[b, _]", "[_, b]", "all_to_all", 48),
        ("[a, b]", "[_, _]", "all_gather", 224),
        ("[_, _], partial<sum: a*b>", "[_, _]", "all_reduce", 448),
        ("[_, _], partial<sum: a>", "[b, _]", "slice all_reduce", 64),
        ("[b, _], partial<max: a>", "[b*a, _]", "reduce_scatter", 32),
        ("[_, _], partial<sum: a*b>", "[b, _]", "reduce_scatter all_reduce", 256),
        ("[b, _]", "[_, _], partial<sum: b>", "to_partial", 0),
        ("[b, _] @0", "[b, _], partial<sum: pp>", "to_partial", 0),
        ("[b, _] @0", "[_, b] @1", "send", 64),
        ("[_, _] @0", "[a, b] @1", "slice send", 32),
        ("[b, _] @1", "[b, _]", "broadcast", 64),
    ],
)
def test_plans_are_the_cheapest(source, target, steps, sent):
    pair = layout(source), layout(target)
    assert " ".join(step.kind.name.removeprefix("dist.") for step in plan(*pair)) == steps
    assert traffic(*pair) == sent


def test_axes_that_keep_their_place_take_no_part():
    (step,) = plan(layout("[a*b, _]"), layout("[a, b]"))
    assert [axis.name for axis in step.axes] == ["b"]


def test_planning_visits_no_rank(monkeypatch):
    mesh = Mesh(a=256, b=256)
    monkeypatch.setattr(Mesh, "coords", None)
    assert traffic(
        layout("[a, _], partial<sum: b>", (4096, 4096), mesh), layout("[b, a]", (4096, 4096), mesh)
    )


@pytest.mark.parametrize("rows", [16, 10, 3])
def test_a_split_of_the_first_dim_needs_no_copy(rows):
    split, whole = layout("[b, _]", (rows, 6)), layout("[_, _]", (rows, 6))
    packing = Packing(
        [whole.shape], [list(pieces(whole, split, split.split_axes, MESH.coords(0)).values())]
    )
    tensor = torch.zeros(whole.shape)
    assert packing.pack([tensor]).data_ptr() == tensor.data_ptr()
