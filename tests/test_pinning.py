"""A later program on the state of the first, which may also need state that the first one lacks."""

import pytest
import torch

import shardir
from shardir import Mesh, PassManager, Program
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.dist.state import GivenOp, PersistOp
from shardir.dialects.module import body_ops, states_of
from shardir.passes.order import PIPELINE, with_pins
from shardir.passes.pinning.pins import layouts_of
from tests.models import Words, words
from tests.parity import seeded

CASES = {
    "zero1": (Mesh(dp=2, tp=2), {"zero": 1, "plan": "megatron"}),
    "zero3-bf16": (Mesh(dp=2, tp=2), {"zero": 3, "plan": "megatron", "precision": "bf16"}),
    "stages-bf16": (Mesh(pp=2, dp=2), {"zero": 1, "microbatches": 2, "precision": "bf16"}),
    "named-stages": (Mesh(pp=2, dp=2), {"zero": 3, "stages": ["blocks.0"]}),
}


def compiled(mesh, options, *, frozen=(), pinned=None, rows=4):
    model = seeded(Words)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name != "gain" and not name.startswith(frozen)
    optimizer = torch.optim.AdamW(model.parameters())
    program = shardir.export(model, words(rows), mesh, optimizer=optimizer, **options)
    return PassManager(with_pins(PIPELINE, pinned or {}), verify_each=True).run(program).module


def spelled(module):
    return {name: str(layout) for name, layout in layouts_of(module).items()}


def symbols(module, kind):
    return {op.symbol for op in body_ops(module) if isinstance(op, kind)}


@pytest.mark.sampled(count=2)
@pytest.mark.parametrize("mesh, options", CASES.values(), ids=CASES)
def test_an_unfrozen_block_gets_the_state_that_it_would_have_had_from_the_start(mesh, options):
    first = compiled(mesh, options, frozen="blocks.1")
    later = compiled(mesh, options, pinned=layouts_of(first))
    new = states_of(later).keys() - states_of(first).keys()
    roles = {states_of(later)[name].role for name in new}
    masters = {states_of(later)[name].of for name in new if name.endswith(".master")}
    given = {op.symbol: op.results[0].type for op in body_ops(later) if isinstance(op, GivenOp)}

    assert roles == {"moment", "counter"} | ({"master"} if "precision" in options else set())
    assert spelled(later) == spelled(compiled(mesh, options))
    assert spelled(first).items() <= spelled(later).items()
    assert symbols(later, PersistOp) == new
    assert given == {name: states_of(later)[name].type for name in masters}
    assert states_of(Program.parse(str(Program(later))).module).keys() == states_of(later).keys()


def test_new_state_joins_its_parameter_on_a_stage_that_the_program_would_not_have_chosen():
    mesh = Mesh(pp=2, dp=2)
    first = compiled(mesh, {"zero": 1, "stages": ["blocks.0"]}, frozen="blocks.0")
    for options in ({"zero": 1}, {"zero": 1, "stages": ["blocks.1"]}):
        later = spelled(compiled(mesh, options, pinned=layouts_of(first)))
        assert later["blocks.0.up.weight"] == "[_, _] on [pp = 1]"
        assert later["blocks.0.up.weight.exp_avg"] == "[dp, _] on [pp = 1]"


@pytest.mark.sampled(count=2)
@pytest.mark.parametrize("mesh, options", CASES.values(), ids=CASES)
def test_pins_cost_no_communication(mesh, options):
    def collectives(module):
        ops = (op for op in body_ops(module) if op.parent_op().sym_name.data != "startup")
        return [(op.name, op.result_types) for op in ops if isinstance(op, CommunicationOp)]

    pinned = layouts_of(compiled(mesh, options))
    later, alone = compiled(mesh, options, pinned=pinned, rows=8), compiled(mesh, options, rows=8)
    assert collectives(later) == collectives(alone)
    assert not symbols(later, PersistOp)
