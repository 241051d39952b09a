"""Kinds of wrong answer that sharding systems have given, each on a small input with its right value."""

import pytest
import torch
from torch.nn import functional

from shardir import Mesh
from tests.parity import assert_parity
from tests.rules.programs import compiled, eager_loss_and_gradients, loss_and_gradients, run

TWO = Mesh(m=2)


def floats(count):
    return torch.arange(float(count))


def test_a_constant_is_added_to_a_sum_once():
    assert run(lambda x: x.sum() + 3, TWO, (floats(6), "[m]")) == 18


def test_a_cast_waits_for_the_sum():
    assert run(lambda x: x.sum().long(), TWO, (torch.tensor([0.75, 0.75]), "[m]")) == 1
    assert run(lambda x: x.sum().bfloat16(), TWO, (torch.tensor([257.0, -256.0]), "[m]")) == 1


def test_integer_division_waits_for_the_sum():
    assert run(lambda x: x.sum() // 2, TWO, (torch.tensor([1, 1]), "[m]")) == 1


def test_a_pending_maximum_is_no_pending_sum():
    x = torch.tensor([1.0, 5.0])
    assert run(lambda x: -x.amax() + 2 * x.amin() + x.sum(), TWO, (x, "[m]")) == 3


def test_no_partial_sum_is_returned():
    assert run(torch.sum, TWO, (floats(6), "[m]")) == 15


def test_the_bias_of_a_row_split_linear_counts_once():
    x, weight, bias = (
        (torch.ones(3, 4), "[_, m]"),
        (torch.ones(1, 4), "[_, m]"),
        (torch.tensor([10.0]), "[_]"),
    )
    assert run(functional.linear, TWO, x, weight, bias).tolist() == [[14]] * 3
    loss, (_, of_bias) = loss_and_gradients(
        lambda w, b, x: functional.linear(x, w, b).sum(), TWO, [weight, bias], [x]
    )
    assert (loss, of_bias) == (42, 3)


@pytest.mark.parametrize(("count", "ranks", "mean"), [(5, 2, 2), (3, 4, 1)])
def test_a_mean_over_uneven_or_empty_shards(count, ranks, mean):
    assert run(torch.mean, Mesh(m=ranks), (floats(count), "[m]")) == mean


@pytest.mark.parametrize(
    ("targets", "right"), [([0, -100, 3, 3], 1.4402), ([-100, -100, 3, 3], 0.4402)]
)
@pytest.mark.parametrize("layouts", [("[m, _]", "[m]"), ("[_, m]", "[_]")])
def test_a_loss_divides_by_the_whole_count(targets, right, layouts):
    logits, labels = [(floats(4).repeat(4, 1), layouts[0])], [(torch.tensor(targets), layouts[1])]
    found = loss_and_gradients(functional.cross_entropy, TWO, logits, labels)
    assert found[0].item() == pytest.approx(right, abs=1e-4)
    torch.testing.assert_close(
        found, eager_loss_and_gradients(functional.cross_entropy, logits, labels)
    )


def test_indices_are_global():
    x = torch.tensor([[1, 9, 2, 3, 4, 8], [0, 1, 2, 3, 7, 5]])
    assert run(lambda x: x.max(1).indices, TWO, (x, "[_, m]")).tolist() == [1, 4]


def test_the_padding_index_is_global():
    def lookup(table, ids):
        return functional.embedding(ids, table, padding_idx=1).sum()

    _, (gradient,) = loss_and_gradients(
        lookup, TWO, [(torch.zeros(7, 1), "[m, _]")], [(torch.arange(7), "[_]")]
    )
    assert gradient.flatten().tolist() == [1, 0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("index", [-1, 6])
@pytest.mark.parametrize("layout", ["[m, _]", "[(3, 2:m), _]"])
def test_an_index_outside_a_split_table_fails_as_it_does_in_eager(index, layout):
    step, (_, table) = compiled(
        functional.embedding, TWO, (torch.tensor([0]), "[_]"), (torch.ones(6, 2), layout)
    )
    with pytest.raises(Exception, match="out of range"):
        step((torch.tensor([index]), table))


def test_a_view_across_a_split_dim():
    x = floats(96).view(12, 8)
    assert torch.equal(run(lambda x: x.view(16, 6), Mesh(m=4), (x, "[_, m]")), x.view(16, 6))


def test_heads_that_the_mesh_does_not_divide():
    def per_head(x):
        return (x.view(2, 3, 4).softmax(-1) * floats(4)).sum()

    x = [(torch.randn(2, 12), "[_, m]")]
    torch.testing.assert_close(
        loss_and_gradients(per_head, TWO, x), eager_loss_and_gradients(per_head, x)
    )


def test_one_key_head_on_two_ranks():
    def attend(q, k, v):
        return (
            functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            .square()
            .sum()
        )

    qkv = [(torch.randn(1, heads, 5, 8), "[_, m, _, _]") for heads in (4, 1, 1)]
    torch.testing.assert_close(
        loss_and_gradients(attend, TWO, qkv), eager_loss_and_gradients(attend, qkv)
    )


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(2, 8), torch.nn.Linear(4, 2)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * up).square().mean()


def test_a_fused_projection_costs_one_all_reduce():
    step = assert_parity(
        Gated, lambda: torch.randn(3, 2), Mesh(tp=2), plan={"up": "colwise", "down": "rowwise"}
    )
    collectives = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    assert [str(step.program).count(f"dist.{name}") for name in collectives] == [1, 0, 0, 0]


def test_two_axes_on_one_uneven_dim():
    assert run(
        lambda x: x.cumsum(0).diff(), Mesh(a=2, b=2), (floats(6).cumsum(0)[1:], "[a*b]")
    ).tolist() == [
        3,
        6,
        10,
        15,
    ]
    assert run(torch.clone, Mesh(a=2, b=2), (floats(5) + 1, "[a*b]")).tolist() == [1, 2, 3, 4, 5]


def test_the_order_of_the_mesh():
    mesh = Mesh(m=4, ranks=[2, 0, 3, 1])
    assert run(torch.add, mesh, (floats(4), "[m]"), (floats(4), "[_]")).tolist() == [0, 2, 4, 6]


def test_a_strided_tensor_in_a_collective():
    x = torch.stack([floats(6).view(3, 2), floats(6).view(3, 2) + 10])
    assert run(lambda x: x.sum(0)[:, 0], TWO, (x, "[m, _, _]")).tolist() == [10, 14, 18]


def test_dropout_differs_between_shards():
    first, second = run(functional.dropout, TWO, (torch.ones(2, 256), "[m, _]"))
    assert not torch.equal(first, second)


def test_dropout_agrees_between_replicas():
    def spread(shared, split):
        return functional.dropout(shared).flip(0) * split

    first, second = run(spread, TWO, (torch.ones(256), "[_]"), (torch.ones(2, 1), "[m, _]"))
    assert torch.equal(first, second) and 0 < first.count_nonzero() < 256
