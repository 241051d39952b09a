"""Reads the einsum notation for rules, such as `"...ik,kj->...ij"`, into a label for each dim."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from shardir.dialects.dist.layout import Shape
from shardir.support.errors import ShardirError

Label = Hashable
"""What a rule calls a factor, such as a letter."""
Labels = Sequence[Label]
"""For each dim of a tensor: a name, a tuple of names (a product), or None (it stays whole)."""


@dataclass(frozen=True)
class BatchDim:
    """The label of a dim under `...`. It counts from the right, as broadcasting does."""

    index: int


def check_notation(spec: object, reduce: object, linear: object) -> None:
    """Refuses arguments of `Signature.rule` that would be wrong for any shapes."""
    if not isinstance(spec, tuple):
        if not isinstance(spec, str) or spec.count("->") != 1:
            raise ShardirError(f"a rule is spelled as 'ik,kj->ij' is, not as {spec!r}")
        for term in re.split(",|->", spec.replace(" ", "")):
            _parse_term(term, ())
    if reduce not in (None, "sum", "max", "min"):
        raise ShardirError(f"reduce is 'sum', 'max' or 'min', not {reduce!r}")
    lists_positions = isinstance(linear, list | tuple) and all(map(_are_positions, linear))
    if linear not in ("each", "all") and not lists_positions:
        raise ShardirError(
            f"linear is 'each', 'all' or lists of positions such as [[0, 2]], not {linear!r}"
        )


def parse_rule(
    spec: str, inputs: Sequence[Shape], outputs: Sequence[Shape]
) -> tuple[list[Labels], list[Labels]]:
    """Returns the labels of each input and of each output. The shapes say what `...` covers."""
    left, arrow, right = spec.replace(" ", "").partition("->")
    input_terms = left.split(",") if inputs else []
    output_terms = right.split(",")
    if not arrow or len(input_terms) != len(inputs) or len(output_terms) != len(outputs):
        raise ShardirError(
            f"the rule {spec!r} does not fit {len(inputs)} operands and {len(outputs)} results"
        )
    input_labels = list(map(_parse_term, input_terms, inputs))
    output_labels = list(map(_parse_term, output_terms, outputs))
    return input_labels, output_labels


def _parse_term(term: str, shape: Shape) -> Labels:
    tokens = re.findall(r"\.\.\.|\([A-Za-z]+\)|[A-Za-z_]", term)
    if "".join(tokens) != term or tokens.count("...") > 1:
        raise ShardirError(f"bad rule term {term!r}; use letters, (ab) for a product, _ and ...")
    labels: list[Label] = []
    for token in tokens:
        if token == "...":
            batch_dims = len(shape) - (len(tokens) - 1)
            labels += map(BatchDim, reversed(range(batch_dims)))
        elif token == "_":
            labels.append(None)
        elif token[0] == "(":
            labels.append(tuple(token[1:-1]))
        else:
            labels.append(token)
    return labels


def _are_positions(group: object) -> bool:
    if not isinstance(group, list | tuple | range):
        return False
    return all(type(position) is int and position >= 0 for position in group)
