"""The masks of trees of tokens that are packed into one row, and a dense reference for them."""

from typing import NamedTuple

import torch

from shardir.backend.kernels.attention.kernel import KernelSettings, Operands
from shardir.backend.kernels.attention.masked import KnownMasks
from shardir.backend.kernels.attention.rectangles import ScoresSize
from shardir.dialects.aten.attention_masks import Band, Comparison

CAUSAL = Band(None, 0)
SCALE = 0.4


class Segment(NamedTuple):
    """Some tokens, and the segments that follow them. `left` and `right` of its keys are hidden."""

    length: int
    children: tuple = ()
    left: int = 0
    right: int = 0


def random_tree(draw, depth, longest, padded=False):
    count = draw.randint(2, 4) if depth > 1 else 0
    children = tuple(random_tree(draw, depth - 1, longest, padded) for _ in range(count))
    length = draw.randint(1, longest)
    left, right = (draw.choice([0, 0, draw.randint(0, length)]) * padded for _ in range(2))
    return Segment(length, children, left, right)


def comparisons_of(trees, filler=0, window=None):
    """Returns the comparisons of a row that has `trees`, and then `filler` tokens."""
    tokens = []  # the tree by query and by key, the segment, the last one below it, the position

    def count(segment):
        return 1 + sum(map(count, segment.children))

    def add(tree, segment, number, start):
        last = number + count(segment) - 1
        for at in range(segment.length):
            is_shown = segment.left <= at < segment.length - segment.right
            tokens.append((tree, tree if is_shown else -1, number, last, start + at))
        for child in segment.children:
            number = add(tree, child, number + 1, start + segment.length)
        return last

    number = -1
    for tree, root in enumerate(trees):
        number = add(tree, root, number + 1, 0)
    tokens += [(-2, -1, 0, 0, 0)] * filler
    tree, shown, segment, last, position = torch.tensor(tokens).T.contiguous()
    found = [("eq", tree, shown)]
    if any(root.children for root in trees):
        found.append(("ge", segment, last))
    if window:
        found.append(("ge", position + 1 - window, position))
    return [Comparison(name, q.view(1, 1, -1, 1), k.view(1, 1, 1, -1)) for name, q, k in found]


def size_of(comparisons):
    _, by_query, by_key = comparisons[0]
    return ScoresSize(len(by_query), by_query.shape[2], by_key.shape[3])


def known_masks(band, comparisons, device="cpu"):
    return KnownMasks(torch.device(device), size_of(comparisons), band, comparisons)


def random_operands(comparisons, dtype, heads=4, size=8):
    """Returns the operands and a gradient, in memory as projections write them."""
    rows, queries, keys = size_of(comparisons)
    q, grad = torch.randn(2, rows, queries, heads, size).to(dtype).transpose(2, 3)
    k, v = torch.randn(2, rows, keys, heads // 2, size).to(dtype).transpose(2, 3)
    return Operands(q, k, v, None, None, comparisons), grad


def settings(**others):
    return KernelSettings(scale=SCALE, **others)


def dense_mask(band, comparisons):
    _, queries, keys = size_of(comparisons)
    seen = torch.ones(queries, keys, dtype=torch.bool)
    seen = seen if band.lowest is None else seen.triu(band.lowest)
    seen = seen if band.highest is None else seen.tril(band.highest)
    for name, by_query, by_key in comparisons:
        seen = seen & getattr(torch, name)(by_key, by_query)
    return seen


def reference(x, grad, band):
    """Returns the output and the three gradients, from all scores in fp64."""
    q, k, v = exact = [t.double().requires_grad_() for t in x[:3]]
    seen = dense_mask(band, x.comparisons)
    scores = q @ k.repeat_interleave(2, 1).mT * SCALE
    out = (scores.masked_fill(~seen, -1e30).softmax(-1) * seen) @ v.repeat_interleave(2, 1)
    return [out.detach(), *torch.autograd.grad(out, exact, grad.double())]


def assert_close(found, expected, tolerance, note=""):
    for ours, theirs in zip(found, expected, strict=True):
        error = (ours.cpu() - theirs).abs().max()
        assert error <= tolerance * max(theirs.abs().max(), 1), note


def random_masks(draw, longest):
    """Returns a band and comparisons: trees, with any of the things that can go with them."""
    padded = draw.random() < 0.4
    trees = [
        random_tree(draw, draw.randint(1, 3), longest, padded) for _ in range(draw.randint(1, 3))
    ]
    window = draw.choice([None, None, draw.randint(1, 2 * longest)])
    comparisons = comparisons_of(trees, draw.choice([0, 3]), window)
    _, length, _ = size_of(comparisons)
    if draw.random() < 0.2:
        ids = torch.arange(length) // draw.randint(longest, 3 * longest)
        comparisons.append(Comparison("eq", ids.view(1, 1, -1, 1), ids.view(1, 1, 1, -1)))
    if draw.random() < 0.2:  # a second row, whose numbers are rotated
        comparisons = [
            Comparison(name, torch.cat([q, q.roll(3, 2)]), torch.cat([k, k.roll(3, 3)]))
            for name, q, k in comparisons
        ]
    if draw.random() < 0.2:  # fewer keys than queries
        keys = draw.randint(1, length)
        comparisons = [each._replace(by_key=each.by_key[..., :keys]) for each in comparisons]
    return draw.choice([CAUSAL, CAUSAL, CAUSAL, Band()]), comparisons
