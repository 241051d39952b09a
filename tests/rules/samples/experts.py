"""The expert ops, on rows in the order of the tokens. Expert 3 gets no row."""

import torch

from tests.rules.samples.base import aten, call, ints, own, real, samples

EXPERTS = 4


def summed(rows, ids):
    return rows.new_zeros(EXPERTS + 1, *rows.shape[1:]).index_add(0, ids, rows)[:EXPERTS]


@samples("expert_mm")
def expert_mm():
    x, w, ids, bias = real(6, 5), real(EXPERTS, 5, 3), ints(3, 6), real(EXPERTS, 3)
    product = torch.einsum("ik,ikn->in", x, w[ids])
    yield own("expert_mm", [x, w, ids], product)
    yield own("expert_mm", [x, w.mT.contiguous(), ids, bias], product + bias[ids], transposed=True)
    yield own(
        "expert_mm",
        [x, w, ids.index_fill(0, torch.tensor(1), EXPERTS)],
        product.index_fill(0, torch.tensor(1), 0),
    )


@samples("expert_outer")
def expert_outer():
    x, y, ids = real(6, 5), real(6, 3), torch.tensor([2, 0, EXPERTS, 2, 1, 0])
    yield own("expert_outer", [x, y, ids], summed(x[:, :, None] * y[:, None], ids))


@samples("expert_select")
def expert_select():
    table, ids = real(EXPERTS, 5, 3), ints(3, 6)
    yield own("expert_select", [table, ids], table[ids])


@samples("expert_sum")
def expert_sum():
    x, ids = real(6, 5), torch.tensor([2, 0, EXPERTS, 2, 1, 0])
    yield own("expert_sum", [x, ids], summed(x, ids))


@samples("histc")
def histc():
    yield call(aten.histc, real(6, 5), 4, -1, 1)
    yield call(aten.histc, real(5), 3)
