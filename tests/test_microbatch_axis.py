"""The microbatch axis is in a compiled program's mesh, but holds no processes. Nothing may take it to hold any."""

from functools import partial
from unittest import mock

import pytest

import shardir
from shardir import Mesh, Program, ShardirError, Step
from shardir.passes.planning.given import plan_of
from shardir.session.local.batch import LocalBatch
from shardir.tools import opt
from tests.models import Words, words
from tests.parity import (
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
)

GRID = Mesh(dp=2, tp=2, ranks=[2, 0, 3, 1])
eight_rows = partial(words, 8)


@pytest.fixture
def step():
    step = parallel_step(Words, eight_rows, GRID, adamw, plan="megatron", zero=1, microbatches=2)
    assert step.program.mesh.size_of("mb") == 2
    return step


def test_what_leaves_a_step_is_as_without_microbatches(step, tmp_path):
    plain = parallel_step(Words, eight_rows, GRID, adamw, plan="megatron", zero=1)
    assert plan_of(step.program.module) == plan_of(plain.program.module)
    for rank in range(GRID.size):
        assert_close(step.local_state(rank), plain.local_state(rank), rtol=0, atol=0)
    plain(eight_rows())
    for save in (Step.save, Step.save_pretrained):
        step.load_state_dict(seeded(Words, 1).state_dict())
        save(step, tmp_path / save.__name__)
        plain.load(tmp_path / save.__name__)
        assert_close(plain.full_state_dict(), dict(seeded(Words, 1).state_dict()), rtol=0, atol=0)


def test_local_rows_stay_on_their_ranks_unless_rows_may_be_skipped():
    options = dict(plan="megatron", zero=1, microbatches=2, skip_rows=False)
    step = parallel_step(Words, eight_rows, GRID, adamw, **options)
    batch = eight_rows()
    with mock.patch.object(
        LocalBatch, "_joined", side_effect=AssertionError("the rows were exchanged")
    ):
        loss = step(
            [{key: value.chunk(2)[at] for key, value in batch.items()} for at in range(2)],
            local=True,
        )
    assert_close(loss, eager_step(Words)(batch))


@pytest.mark.parametrize("microbatches", [None, 3])
def test_a_compiled_programs_mesh_serves_another_step(step, microbatches):
    other = assert_parity(
        Words, eight_rows, step.program.mesh, steps=1, plan="megatron", microbatches=microbatches
    )
    assert other.program.mesh.size_of("mb") == (microbatches or 1)


def test_the_mesh_flag_names_only_processes(tmp_path):
    eager = eager_step(Words)
    program = shardir.export(
        eager.model, eight_rows(), Mesh(dp=2), optimizer=eager.optimizer, microbatches=2
    )
    (tmp_path / "in.mlir").write_text(
        str(shardir.PassManager.parse("canonicalize,plan,propagate").run(program))
    )
    opt.main(
        [
            str(tmp_path / "in.mlir"),
            "--mesh",
            "dp=2",
            "--auto-parallel",
            "-o",
            str(tmp_path / "out.mlir"),
        ]
    )
    step = Step(Program.parse((tmp_path / "out.mlir").read_text()), state=eager.model.state_dict())
    assert_same_steps(step, eager, eight_rows, [0])


def test_microbatches_cannot_exchange_data():
    text = """
    dist.mesh @m = <dp = 2, mb = 2>
    func.func @main(%x: !dist.tensor<4xf32, @m, [mb]>) -> !dist.tensor<4xf32, @m, [_]> {
      %y = dist.all_gather %x : !dist.tensor<4xf32, @m, [_]>
      func.return %y : !dist.tensor<4xf32, @m, [_]>
    }"""
    with pytest.raises(ShardirError, match="microbatches cannot exchange data"):
        Step(Program.parse(text))
