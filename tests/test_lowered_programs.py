"""A lowered program runs as written, or is refused. No pass repairs it."""

import pytest
import torch

import shardir
from shardir import Mesh, PassManager, Program, ShardirError, Step
from shardir.dialects.builder import erase
from tests.models import Words, words
from tests.parity import parallel_step, sgd

PRODUCT = """
dist.mesh @m = <tp = 2>
func.func @main(%x: !dist.tensor<4x8xf32, @m, [_, tp]>, %w: !dist.tensor<8x4xf32, @m, [tp, _]>)
    -> !dist.tensor<4x4xf32, @m, [_, _]> {
  %0 = aten.mm(%x, %w) : tensor<4x4xf32>
  %1 = aten.relu(%0) : !dist.tensor<4x4xf32, @m, [_, _]>
  func.return %1 : !dist.tensor<4x4xf32, @m, [_, _]>
}
"""

CAST_BY_HAND = """
dist.mesh @m = <tp = 2>
func.func @main(%x: !dist.tensor<4x8xf32, @m, [_, tp]>, %w: !dist.tensor<8x4xf32, @m, [tp, _]>)
    -> !dist.tensor<4x4xbf16, @m, [_, _]> {
  %0 = aten.mm(%x, %w) : !dist.tensor<4x4xf32, @m, [_, _], partial<sum: tp>>
  %1 = aten.to(%0) : !dist.tensor<4x4xbf16, @m, [_, _], partial<sum: tp>>
  %2 = dist.all_reduce %1 over tp : !dist.tensor<4x4xbf16, @m, [_, _]>
  func.return %2 : !dist.tensor<4x4xbf16, @m, [_, _]>
}
"""


def first(program, name):
    return next(op for op in program.module.walk() if op.name == name)


@pytest.mark.parametrize("passes", ["auto-parallel", "propagate,insert-reshards,lower-reshard"])
@pytest.mark.parametrize("finish", [Step, PassManager("auto-parallel").run])
def test_a_deleted_all_reduce_is_not_put_back(passes, finish):
    program = PassManager(passes).run(Program.parse(PRODUCT))
    reduce = first(program, "dist.all_reduce")
    erase(reduce, reduce.operands)
    with pytest.raises(ShardirError, match=r"aten\.relu cannot take .* not linear"):
        finish(Program.parse(str(program)))


def test_a_cast_before_an_all_reduce_is_not_undone():
    with pytest.raises(ShardirError, match=r"<input>:6:3: aten\.to cannot take"):
        Step(Program.parse(CAST_BY_HAND))


def test_an_edit_of_a_lowered_program_runs():
    text = str(PassManager("auto-parallel").run(Program.parse(PRODUCT))).replace(
        "aten.relu", "aten.tanh"
    )
    step = Step(Program.parse(text))
    x, w = torch.randn(4, 8), torch.randn(8, 4)
    assert str(step.program) == text
    torch.testing.assert_close(step(x, w), (x @ w).tanh())


def test_a_training_step_that_lost_its_all_reduce_is_refused():
    model = Words()
    program = shardir.export(model, words(), mesh=Mesh(dp=2), optimizer=sgd(model))
    text = str(PassManager("auto-parallel").run(program))
    reduce = first(program, "dist.all_reduce")
    erase(reduce, reduce.operands)
    assert str(Step(Program.parse(text), state=model.state_dict()).program) == text
    with pytest.raises(ShardirError):
        Step(program, state=model.state_dict())


def test_a_steps_program_always_shows_what_runs():
    step = parallel_step(Words, words, Mesh(dp=2), sgd)
    text = str(step.program)
    reduce = first(step.program, "dist.all_reduce")
    erase(reduce, reduce.operands)
    assert str(step.program) == text
    with pytest.raises(AttributeError):
        step.program = Program.parse(PRODUCT)


@pytest.mark.parametrize("line_end", ["\r", "\r\n"])
def test_any_line_end_gives_the_same_program(line_end):
    text = "// a comment" + PRODUCT
    assert str(Program.parse(text.replace("\n", line_end).encode())) == str(Program.parse(text))
