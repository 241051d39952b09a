"""A digest of a graph of ops that does not depend on the order in which they were written down.

Python orders a set of strings differently in each process. A model that loops over one gives each
rank the same ops in another order, and adds up their results and gradients in another order too.
Such graphs have the same digest. Graphs with the same digest compute the same, apart from rounding
and from which random op gets which numbers.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_MODULUS = 2**128 - 159
"""A prime. Hashes are added up wherever their order must not count."""


class Edge(NamedTuple):
    """A value, as the position of the node that makes it and its position among the results."""

    node: int
    result: int = 0


class Node(NamedTuple):
    """An op, an input or a constant."""

    signature: str
    """Everything that tells it from another node, except for its operands."""
    operands: Sequence[Edge] = ()
    is_sum: bool = False
    """It adds its operands. Sums with one signature count as one sum when one feeds another."""
    is_random: bool = False


def order_free_digest(nodes: Sequence[Node], results: Sequence[Edge]) -> str:
    """Returns the digest of a graph in which each node comes after its operands."""
    hashes = _hashes(nodes, {})
    if any(node.is_random for node in nodes):
        hashes = _hashes(nodes, _names_of_draws(nodes, results, hashes))
    draws = sorted(own for node, own in zip(nodes, hashes, strict=True) if node.is_random)
    return f"{_hash([(hashes[edge.node], edge.result) for edge in results], draws):032x}"


def _hashes(nodes: Sequence[Node], names: dict[int, object]) -> list[int]:
    """Returns a hash of what each node computes. That of a sum is the sum of its terms' hashes."""
    hashes: list[int] = []
    for position, node in enumerate(nodes):
        if node.is_sum:
            terms = (_term(nodes, hashes, node, edge) for edge in node.operands)
            hashes.append(sum(terms) % _MODULUS)
        else:
            operands = [(hashes[edge.node], edge.result) for edge in node.operands]
            hashes.append(_hash(node.signature, operands, names.get(position)))
    return hashes


def _term(nodes: Sequence[Node], hashes: Sequence[int], total: Node, edge: Edge) -> int:
    """Returns what the operand `edge` adds to the hash of the sum `total`."""
    source = nodes[edge.node]
    is_partial_sum = source.is_sum and source.signature == total.signature
    if is_partial_sum:
        return hashes[edge.node]
    return _hash(total.signature, hashes[edge.node], edge.result)


def _names_of_draws(
    nodes: Sequence[Node], results: Sequence[Edge], hashes: Sequence[int]
) -> dict[int, object]:
    """Returns a name for each random op.

    Two that look alike are told apart by their fate: a hash of all that uses their numbers.
    """
    fates = [0] * len(nodes)
    for position, edge in enumerate(results):
        fates[edge.node] += _hash(position, edge.result)
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        fate = fates[position] % _MODULUS
        for index, edge in enumerate(node.operands):
            fates[edge.node] += fate if node.is_sum else _hash(hashes[position], fate, index)
    seen: Counter[int] = Counter()
    names: dict[int, object] = {}
    for position in (position for position, node in enumerate(nodes) if node.is_random):
        fate = fates[position] % _MODULUS
        seen[fate] += 1
        names[position] = fate, seen[fate]
    return names


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()) % _MODULUS
