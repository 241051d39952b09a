"""The `Pipeline` object: its parts, and passes that are added at its points."""

import pytest
import torch

import shardir
from shardir import Mesh, PassManager, ShardirError
from shardir.passes.order import PIPELINE
from shardir.passes.verify_sharding import VerifySharding
from tests.models import Words, words
from tests.parity import seeded
from tests.user_passes import Look


def exported(**options):
    model = seeded(Words)
    optimizer = torch.optim.AdamW(model.parameters())
    return shardir.export(model, words(4), Mesh(dp=2, tp=2), optimizer=optimizer, **options)


def names(pipeline):
    return [pass_.name for pass_ in pipeline]


@pytest.mark.parametrize(
    ("point", "expected"),
    [("imported", set()), ("sharded", {"dist.reshard"}), ("lowered", {"dist.all_reduce"})],
)
def test_each_point_shows_its_form_of_the_program(point, expected):
    look = Look()
    PassManager(PIPELINE.extended(point, [look])).run(exported(plan="megatron"))
    ((_, ops),) = look.seen
    assert ops & {"dist.reshard", "dist.all_reduce"} == expected


@pytest.mark.parametrize(
    ("chooser", "point", "options"),
    [
        ("plan", "sharded", {"plan": "auto"}),
        ("plan", "lowered", {"plan": "auto"}),
        ("fit-memory", "lowered", {"plan": "megatron", "recompute": "auto"}),
    ],
)
def test_candidates_are_compiled_with_the_added_passes(chooser, point, options):
    look = Look()
    program = exported(**options)
    PassManager(PIPELINE.extended(point, [look]).through(chooser)).run(program)
    assert look.seen
    assert all(module is not program.module for module, _ in look.seen)


def test_an_added_pass_does_not_move_the_ends_of_a_part():
    pipeline = PIPELINE.extended("lowered", [VerifySharding()])
    part = pipeline.after("lower-reshard").before("verify-sharding")
    assert names(part)[0] == "verify-sharding"
    assert names(part)[1:] == names(PIPELINE.after("lower-reshard").before("verify-sharding"))


def test_a_selection_keeps_the_order_of_the_pipeline():
    assert names(PIPELINE.only("overlap", "propagate")) == ["propagate", "overlap"]


def test_an_unknown_point_is_refused_with_the_choices():
    with pytest.raises(ShardirError, match="the points are imported, sharded, lowered"):
        PIPELINE.extended("plan", [Look()])
