"""The ops that move rows within parts, and between the parts and a tensor that they share."""

import torch

from tests.rules.samples.base import ints, own, real, samples

PARTS = torch.arange(6)[:, None]


@samples("take_rows")
def take_rows():
    table, index = real(6, 4, 3), ints(4, 6, 5)
    yield own("take_rows", [table, index], table[PARTS, index])
    yield own("take_rows", [table[:1], index], table[0, index])


@samples("sum_rows")
def sum_rows():
    rows, index = real(6, 5, 3), ints(4, 6, 5)
    total = rows.new_zeros(6, 4, 3).index_put((PARTS, index), rows, accumulate=True)
    yield own("sum_rows", [rows, index], total)
    yield own("sum_rows", [rows, index], total.sum(0, keepdim=True))
