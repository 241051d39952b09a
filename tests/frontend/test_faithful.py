"""Code whose result would change if a trace ran it differently from eager PyTorch."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.utils import is_torchdynamo_compiling
from transformers.utils.import_utils import is_tracing

import shardir
from shardir import Mesh, ShardirError
from tests.frontend.models import Probe, batch
from tests.models import Words, llama, words
from tests.parity import assert_close, assert_parity, sgd
from tests.zoo import padded_text, text


class Tiled(torch.autograd.Function):
    """Keeps no activations. Its backward pass runs the block again, tile by tile, and calls `.backward()` on each."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return torch.cat([block(tile) for tile in x.chunk(2, 1)], 1)

    @staticmethod
    def backward(ctx, gradient):
        tiles = [tile.detach().requires_grad_() for tile in ctx.saved_tensors[0].chunk(2, 1)]
        for tile, part in zip(tiles, gradient.chunk(2, 1), strict=True):
            with torch.enable_grad():
                ctx.block(tile).backward(part)
        return None, torch.cat([tile.grad for tile in tiles], 1)


class WritesGrad(torch.autograd.Function):
    """Adds the weight's gradient to `.grad` itself, as fused gradient accumulation does."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return x @ layer.weight.T

    @staticmethod
    def backward(ctx, gradient):
        weight = ctx.layer.weight
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad += gradient.flatten(0, 1).T @ ctx.x.flatten(0, 1)
        return None, gradient @ weight


def tiled_through_a_closure():
    model = Probe(block=nn.Linear(8, 8))
    weight = model.block.weight
    model.function = lambda _, y: Tiled.apply(lambda tile: (tile @ weight).tanh(), y)
    return model


def backward_in_the_forward_pass(module, y):
    module.block(y.detach()).pow(2).mean().backward()
    return module.block(y)


def only_under_grad(module, y):
    """A re-entrant checkpoint runs its first pass without gradients."""
    return checkpoint(
        lambda z: module.block(z) * (1 + torch.is_grad_enabled()), y, use_reentrant=True
    )


THROUGH_GRAD = {
    "tiled": lambda module, y: Tiled.apply(module.block, y),
    "tiled_and_used_outside": lambda module, y: module.block(Tiled.apply(module.block, y)),
    "no_parameter_before_it": lambda module, y: Tiled.apply(
        module.block, y.detach().requires_grad_()
    ),
    "written": lambda module, y: WritesGrad.apply(module.block, WritesGrad.apply(module.block, y)),
    "in_the_forward_pass": backward_in_the_forward_pass,
    "reentrant": only_under_grad,
}


@pytest.mark.parametrize("name", THROUGH_GRAD)
def test_a_gradient_that_arrives_through_grad(name):
    class Eager(Probe):
        def forward(self, x):
            self.zero_grad()  # before the forward pass, which may add gradients too
            return super().forward(x)

    step = shardir.parallelize(
        model := seeded_probe(Eager, name),
        batch(),
        Mesh(dp=2, tp=2),
        optimizer=sgd(model),
        plan={"block": "colwise"},
    )
    eager = seeded_probe(Eager, name)
    for x in (batch(), batch()):
        (loss := eager(x)).backward()
        sgd(eager).step()
        assert_close(step(x), loss.detach())
    assert_close(step.full_state_dict(), dict(eager.state_dict()))


def seeded_probe(cls, name):
    torch.manual_seed(0)
    return cls(THROUGH_GRAD[name], block=nn.Linear(8, 8))


def test_a_nested_backward_pass_reaches_a_parameter_held_by_a_closure():
    assert_parity(tiled_through_a_closure, batch, Mesh(dp=2), steps=2, plan={})


def test_a_trace_leaves_every_grad_as_it_was():
    model, outside = tiled_through_a_closure(), nn.Linear(8, 8)
    model.block.weight.grad, outside.bias.grad = own, other = torch.ones(8, 8), torch.ones(8)
    shardir.export(
        model, batch(), Mesh(dp=2), optimizer=sgd(model), loss=lambda model, x: model(outside(x))
    )
    assert (
        model.block.weight.grad is own
        and outside.bias.grad is other
        and own.eq(1).all()
        and other.eq(1).all()
    )
    assert outside.weight.grad is None and model.layer.weight.grad is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_blocks_in_a_pipeline(reentrant):
    def make():
        model = Words(dropout=0.2)
        for block in model.blocks:
            block.forward = lambda x, run=block.forward: checkpoint(run, x, use_reentrant=reentrant)
        return model

    assert_parity(make, words, Mesh(pp=2), steps=2, stages=["blocks.1"], rng="exact")


@dataclasses.dataclass
class Halved:
    x: torch.Tensor
    doubled: torch.Tensor = dataclasses.field(init=False)
    factor: dataclasses.InitVar[int] = 2

    def __post_init__(self, factor):
        self.x = self.x / factor
        self.doubled = self.x * 2
        self.no_field = self.x + 1

    def total(self):
        return self.x + self.doubled.sin() + self.no_field.cos()


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor

    def __post_init__(self):
        object.__setattr__(self, "x", self.x / 2)

    def total(self):
        return self.x


class Pair(collections.namedtuple("Pair", "x y")):
    def __new__(cls, x):
        return super().__new__(cls, x / 2, x)

    def total(self):
        return self.x + self.y


class TakesRecord(Probe):
    def forward(self, record):
        return super().forward(record.total())


@pytest.mark.parametrize("cls", [Halved, Frozen, Pair])
def test_a_record_in_the_batch_is_constructed_once(cls):
    assert_parity(TakesRecord, lambda: {"record": cls(batch())}, Mesh(dp=2), steps=2, plan={})


def test_a_dataclass_as_the_whole_batch_and_as_the_output():
    step = assert_parity(TakesRecord, lambda: Halved(batch()), Mesh(dp=2), steps=2, plan={})
    assert step.local_state(0) and "[dp, _, _]" in str(step.program)
    model, x = Probe(), batch()
    model.forward = lambda x: Halved(model.layer(x), 4)
    expected = model(x)
    assert_close(vars(shardir.parallelize(model, x, Mesh(dp=2))(x)), vars(expected))


ASKS = [lambda _: torch.compiler.is_compiling(), lambda _: is_torchdynamo_compiling(), is_tracing]


def test_the_users_code_never_sees_a_tracing_flag():
    def loss(model, batch):
        sides = []

        def hook(_, args, output):
            sides.extend(output.pow(2).mean() * 100 for asks in ASKS if not asks(output))

        with model.model.layers[0].mlp.register_forward_hook(hook):
            return model(**batch).loss + sum(sides)

    assert_parity(
        lambda: llama(num_hidden_layers=1), padded_text, Mesh(dp=2), steps=1, plan={}, loss=loss
    )


def test_a_read_of_values_is_refused_even_under_a_tracing_flag():
    model = Probe(lambda _, y: y if torch.compiler.is_compiling() else y / y.max().item())
    with pytest.raises(ShardirError, match="depends on a tensor's values"):
        shardir.export(model, batch(), Mesh(dp=2))


def switch_transformer(sparse_layers):
    sizes = dict(
        d_model=16, d_kv=8, d_ff=16, num_heads=2, num_layers=1, num_decoder_layers=1, num_experts=2
    )
    config = hf.SwitchTransformersConfig(
        **sizes, vocab_size=509, decoder_start_token_id=0, use_cache=False
    )
    config.encoder_sparse_step = config.decoder_sparse_step = sparse_layers
    return hf.SwitchTransformersForConditionalGeneration(config)


def test_a_model_that_makes_its_own_mask_only_outside_a_compiler():
    assert_parity(
        lambda: switch_transformer(0), lambda: text(2, 4), Mesh(dp=2), steps=1, plan={}, rng="exact"
    )
    model = switch_transformer(1)
    with pytest.raises(ShardirError, match=r"(?s)depends on a tensor's values.*nonzero"):
        shardir.export(model, text(2, 4), Mesh(dp=2), optimizer=sgd(model))


def dpo(model, batch):
    margin = model(batch["x"]) * 0 + (batch["chosen"] - batch["rejected"]) - 2.2
    return -F.logsigmoid(margin).mean()


def test_precision_leaves_what_only_the_loss_reads():
    example = {
        "x": batch(),
        "chosen": torch.full((4,), -2480.8),
        "rejected": torch.full((4,), -2483.0),
    }
    step = shardir.parallelize(
        model := Probe(), example, Mesh(dp=2), optimizer=sgd(model), loss=dpo, precision="bf16"
    )
    assert_close(step(example), torch.tensor(0.6931), rtol=1e-4)


def test_precision_rounds_a_tensor_for_the_model_but_not_for_the_loss():
    def loss(model, x):
        assert x.dtype == torch.float32 and model(x - 2480).dtype == torch.bfloat16
        return (model(x - 2480) + (x - 2480)).mean()

    model, x = nn.Linear(8, 8), batch() + 2480
    low = F.linear((x - 2480).bfloat16(), model.weight.bfloat16(), model.bias.bfloat16())
    step = shardir.parallelize(
        model, x, Mesh(dp=2), optimizer=sgd(model), loss=loss, precision="bf16"
    )
    assert_close(step(x), (low + (x - 2480)).mean().detach(), rtol=1e-3)


class Regressor(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.layer, self.criterion = nn.Linear(8, 8), criterion
        self.noise = nn.Parameter(torch.ones(8))
        self.register_buffer("offset", torch.full((8,), 2481.3))

    def forward(self, x, target):
        return self.criterion(self.layer(x) * self.noise, target - self.offset)


@pytest.mark.parametrize(
    "criterion",
    [
        F.mse_loss,
        F.huber_loss,
        lambda y, t: F.binary_cross_entropy(y.sigmoid(), t.sigmoid()),
        lambda y, t: (y @ t.mT).pow(2).mean() / 8,
    ],
    ids=["mse", "huber", "bce", "product"],
)
def test_precision_leaves_targets_and_buffers_that_feed_no_layer(criterion):
    torch.manual_seed(0)
    model, example = Regressor(criterion), (batch(), batch() * 2 + 2483)
    start = model.layer.weight.detach().clone()
    (expected := model(*example)).backward()
    update = -0.1 * model.layer.weight.grad
    step = shardir.parallelize(model, example, Mesh(dp=2), optimizer=sgd(model), precision="bf16")
    assert_close(step(example), expected.detach(), rtol=2**-7)
    assert (step.full_state_dict()["layer.weight"] - start - update).norm() < 2**-6 * update.norm()
    assert all(
        "bf16" in str(op.results[0].type)
        for op in step.program.module.walk()
        if op.name == "aten.mm"
    )


@pytest.mark.parametrize("mesh", [Mesh(dp=1), Mesh(dp=2)], ids=str)
def test_precision_leaves_buffers_that_accumulate(mesh):
    def counts(module, y):
        module.buffer_count += 1
        module.buffer_mean.lerp_(y.detach().mean((0, 1)), 1e-4)
        return module.last(module.norm(y) + module.buffer_mean)

    extras = dict(
        buffer_count=torch.tensor(1000.0), buffer_mean=torch.full((8,), 1.001), last=nn.Linear(8, 8)
    )
    model, x = Probe(counts, norm=nn.BatchNorm1d(6, momentum=1e-4), **extras), batch()
    model(x)
    step = shardir.parallelize(
        copied := copy.deepcopy(model), x, mesh, optimizer=sgd(copied), precision="bf16"
    )
    step(x), model(x)
    state = step.full_state_dict()
    assert_close(
        {name: state[name] for name, _ in model.named_buffers()},
        dict(model.named_buffers()),
        rtol=2e-6,
        atol=2e-6,
    )
    assert all(
        "bf16" in str(op.results[0].type)
        for op in step.program.module.walk()
        if op.name == "aten.mm"
    )
