"""Rules for `torch.library` ops."""

import pytest
import torch

import shardir
from shardir import Mesh, ShardirError
from tests.rules.programs import compiled, eager_loss_and_gradients, loss_and_gradients


def library_op(name):
    @torch.library.custom_op(f"shardir_tests::{name}", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor, gain: float) -> torch.Tensor:
        return x @ weight * gain

    def backward(context, grad):
        x, weight = context.saved_tensors
        return project(grad, weight.T, context.gain), project(x.T, grad, context.gain), None

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.gain = inputs[2]

    project.register_fake(lambda x, weight, gain: x.new_empty(*x.shape[:-1], weight.shape[1]))
    project.register_autograd(backward, setup_context=save)
    return project


ruled = shardir.sharding_rule("...k,kj->...j", reduce="sum", linear="each")(library_op("ruled"))
unruled, misruled = library_op("unruled"), library_op("misruled")
X, WEIGHT = torch.randn(3, 6), torch.randn(6, 5)


def test_the_oracle_passes_a_right_rule():
    assert shardir.check_rule(ruled, X, WEIGHT, gain=2.0) > 10


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (
            "ik,kj->ij",
            {"reduce": "max"},
            r"wrong for \(\[_, a\]; \[a, _\]\) -> .*partial<max: a>.*differs",
        ),
        ("ik,kj->ij", {"linear": "all"}, "partial<sum: a>.*differs"),
        ("ik,lj->ij", {"reduce": "sum"}, "the kernel fails on the shards"),
        ("ij,jk->ji", {}, "do not fit"),
        ("ik->ik", {}, "does not fit 2 operands"),
    ],
)
def test_the_oracle_names_what_a_wrong_rule_breaks(spec, options, message):
    shardir.sharding_rule(spec, **options)("shardir_tests::misruled")
    with pytest.raises(ShardirError, match=message):
        shardir.check_rule(misruled, X, WEIGHT, 2.0)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: shardir.sharding_rule("ij"),
        lambda: shardir.sharding_rule("i j1->i"),
        lambda: shardir.sharding_rule("ij->i", reduce="mean"),
        lambda: shardir.sharding_rule("ij->ij", linear=[0]),
        lambda: shardir.sharding_rule("ij->ij", whole="k"),
        lambda: shardir.sharding_rule("ij->ij")(lambda x: x),
        lambda: shardir.sharding_rule("ij->ij")(torch.ops.aten.mm.default),
        lambda: shardir.check_rule(unruled, X, WEIGHT, 2.0),
    ],
)
def test_a_bad_declaration_is_refused(declare):
    with pytest.raises(ShardirError):
        declare()


@pytest.mark.parametrize(
    ("op", "collective"), [(ruled, "dist.all_reduce"), (unruled, "dist.all_gather")]
)
def test_a_rule_keeps_the_op_split(op, collective):
    step, batch = compiled(lambda x, w: op(x, w, 2.0), Mesh(m=2), (X, "[_, m]"), (WEIGHT, "[m, _]"))
    torch.testing.assert_close(step(batch), X @ WEIGHT * 2)
    assert [
        name for name in ("dist.all_reduce", "dist.all_gather") if name in str(step.program)
    ] == [collective]


@torch.library.custom_op("shardir_tests::awkward", mutates_args=())
def awkward(
    x: torch.Tensor, target: torch.Tensor, origin: float = 0.0, layout: str = "rows"
) -> torch.Tensor:
    return x - target * (origin if layout == "rows" else -origin)


awkward.register_fake(lambda x, *_: torch.empty_like(x))


def test_an_argument_may_have_a_name_that_the_compiler_uses():
    step, batch = compiled(
        lambda x, y: awkward(x, y, 3.0, "columns"), Mesh(m=2), (X, "[_, m]"), (X.cos(), "[m, _]")
    )
    torch.testing.assert_close(step(batch), X + 3 * X.cos())
    assert shardir.check_rule(
        shardir.sharding_rule("ij,ij->ij")(awkward), X, X.cos(), 3.0, "columns"
    )


@pytest.mark.parametrize("op", [ruled, unruled])
def test_training_through_a_custom_op(op):
    def loss(x, weight):
        return op(x, weight, 0.5).tanh().sum()

    leaves = [(X, "[a, b]"), (WEIGHT, "[b, _]")]
    torch.testing.assert_close(
        loss_and_gradients(loss, Mesh(a=2, b=2), leaves), eager_loss_and_gradients(loss, leaves)
    )
