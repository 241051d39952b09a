"""What a distributed model's call does to its arguments, and what the loop does between the call and `backward()`."""

import copy
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh, ShardirError
from tests.loops import batch
from tests.test_own_loop import Classifier, compare


class Net(nn.Module):
    """`forward` is the test's own function."""

    def __init__(self, forward):
        super().__init__()
        self.up, self.down, self.forward = (
            nn.Linear(6, 8),
            nn.Linear(8, 3),
            types.MethodType(forward, self),
        )
        self.register_buffer("queue", torch.randn(8, 3))


def check(loop, forward):
    return compare(loop, Mesh(dp=2), lambda: Net(forward))


@dataclasses.dataclass
class Notes:
    calls: int = 0


@pytest.mark.parametrize("is_traced", [True, False], ids=["compiled", "op by op"])
def test_changes_to_containers_reach_the_caller(is_traced, caplog):
    def forward(self, items, cache, notes):
        hidden = self.up(items["x"] + items.pop("shift"))
        cache.append(hidden if is_traced or hidden.sum() < 1e9 else None)
        items["out"], notes.calls = self.down(sum(cache)), notes.calls + 1

    def loop(model):
        cache, notes = [], Notes()
        for turn in range(2):
            items = {"x": (x := batch(turn)[0]), "shift": x / 2}
            model(items, cache, notes)
            assert (list(items), len(cache), notes.calls) == (["x", "out"], turn + 1, turn + 1)
            assert items["x"] is x
        items["out"].square().sum().backward()
        yield from (*cache, model.up.weight.grad)

    check(loop, forward)
    assert ("runs op by op" not in caplog.text) == is_traced


def test_a_write_to_an_argument_reaches_the_caller():
    def loop(model):
        yield model(x := batch(0)[0], x)
        yield x

    check(loop, lambda self, x, same: self.up(x.relu_() + same))


def test_a_buffer_may_change_before_the_backward_pass():
    def forward(self, x):
        keys = self.down(self.up(x))
        return keys @ self.queue.clone().T, keys.detach()

    def loop(model):
        for turn in range(2):
            scores, keys = model(batch(turn, 8)[0])
            model.queue.copy_(keys)
            scores.square().sum().backward()
            yield model.up.weight.grad

    check(loop, forward)


def test_two_calls_that_write_a_buffer_come_before_the_backward_pass():
    def loop(model):
        for turn in range(2):
            (model(batch(turn)[0]) * model(batch(turn + 2)[0])).sum().backward()
            yield from (parameter.grad for parameter in model.parameters())

    compare(
        loop,
        Mesh(dp=2),
        lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 8))),
    )


def test_a_call_is_not_repeated_with_a_frozen_weight_that_has_changed():
    model = shardir.distribute(Classifier(), Mesh(dp=2))
    model.down.requires_grad_(False)
    logits = model(*batch(0))["logits"]
    model.down.weight.mul_(2)
    with pytest.raises(ShardirError, match=r"'down\.weight' has changed since the forward pass"):
        logits.sum().backward()


def test_a_gradient_that_stays_inside_the_program_cannot_be_asked_for():
    model = shardir.distribute(Classifier(), Mesh(dp=2))
    for ask in (
        lambda loss, logits: (logits.retain_grad(), loss.backward()),
        lambda loss, logits: (logits.register_hook(torch.neg), loss.backward()),
        lambda loss, logits: torch.autograd.grad(loss + logits.sum(), logits),
    ):
        with pytest.raises(
            ShardirError, match="compute the loss from that output outside the model"
        ):
            ask(**model(*batch(0)))


def test_the_gradient_of_an_output_that_the_loop_uses_itself():
    def loop(model):
        logits = model(*batch(0))["logits"]
        logits.register_hook(torch.neg)
        logits.square().sum().backward()
        yield model.up.weight.grad
        yield from torch.autograd.grad(model(*batch(1))["loss"], model.up.weight)

    compare(loop, Mesh(dp=2))


def test_a_call_inside_a_checkpoint():
    def loop(model):
        checkpoint(model, batch(0)[0], use_reentrant=False).square().sum().backward()
        yield model.up.weight.grad

    check(loop, lambda self, x: self.down(self.up(x).tanh()))


def test_batch_norm_of_the_input_runs_op_by_op():
    def loop(model):
        model(batch(0)[0]).square().sum().backward()
        yield model[1].weight.grad

    compare(loop, Mesh(dp=2), lambda: nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(6)))


def test_a_tensor_outside_the_model_may_not_change_before_the_backward_pass():
    bank = torch.ones(8)
    loss = shardir.distribute(Net(lambda self, x: (self.up(x) * bank.clone()).sum()), Mesh(dp=2))(
        batch(0)[0]
    )
    bank.mul_(2)
    with pytest.raises(ShardirError, match="a tensor outside the model"):
        loss.backward()


def test_a_copy_that_was_never_called_can_be_saved(tmp_path):
    average, other = (
        copy.deepcopy(shardir.distribute(Classifier(), Mesh(dp=2), zero=3)),
        Classifier(),
    )
    shardir.save(tmp_path, average)
    shardir.load(tmp_path, shardir.distribute(other, Mesh(tp=2)))
    assert torch.equal(other.up.weight.full_tensor(), average.up.weight.full_tensor())


def test_a_functional_call_differentiates_the_tensors_that_it_is_given():
    def loop(model):
        yield model(*batch(0))["loss"]
        adapted = {"up.weight": model.up.weight * 2}
        torch.func.functional_call(model.eval(), adapted, batch(1))["loss"].backward()
        yield from (model.up.weight.grad, model.down.weight.grad, model(*batch(2))["loss"])

    model = compare(loop, Mesh(dp=2), zero=3)
    with pytest.raises(ShardirError, match=r"torch\.func transform"):
        torch.func.grad(lambda x: model(x)["logits"].sum())(batch(0)[0])


def test_torch_compile_leaves_a_call_alone():
    compare(
        lambda model: [torch.compile(model.eval(), backend="eager")(*batch(0))["loss"]], Mesh(dp=2)
    )


def test_an_embedding_is_no_model_in_its_own_right():
    """It has `from_pretrained` as Hugging Face's models do, but could not fill the stages."""

    def loop(model):
        model(model[0](torch.arange(4)).argmax(-1)).sum().backward()
        yield model[0].weight.grad

    compare(loop, Mesh(pp=2), lambda: nn.Sequential(nn.Embedding(6, 6), nn.Linear(6, 3)))
