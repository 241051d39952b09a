"""The base class of the ops that have a sharding rule."""

from collections.abc import Sequence
from operator import is_
from typing import NamedTuple

from xdsl.ir import Attribute, SSAValue

from shardir.dialects.annotations import RNG_STATE, SITE
from shardir.dialects.attributes import from_attr
from shardir.dialects.base import BaseOp
from shardir.dialects.dist.origin import ORIGIN, error_at
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.rules.assignment import Assignment, assignment_of
from shardir.dialects.rules.rule import Rule, Signature
from shardir.support.caches import clear_with_shape_caches
from shardir.support.errors import ShardirError

_NOT_IN_SIGNATURE = frozenset({ORIGIN, SITE.name, RNG_STATE.name})
"""Attributes that differ from op to op, and would keep each from sharing its rule."""

_shared_rules: dict[tuple[type, Signature], Rule] = {}
clear_with_shape_caches(_shared_rules.clear)


class _CachedRule(NamedTuple):
    """An op's rule, with the types and attributes that it was made for.

    Passes change those in place, so they are compared at each look-up.
    """

    rule: Rule
    types: list[Attribute]
    attributes: dict[str, Attribute]


class RuledOp(BaseOp):
    """An op that computes on tensors, under a sharding rule."""

    @property
    def tensors(self) -> list[SSAValue]:
        """The operands that the rule speaks of: all but the hyperparameters."""
        return [operand for operand in self._operands if is_tensor(operand)]

    @property
    def signature(self) -> Signature:
        """The shapes, dtypes and arguments from which the op's rule is made."""
        inputs = [tensor_of(value) for value in self.tensors]
        outputs = [tensor_of(value) for value in self.results]
        return Signature(
            inputs=tuple(tensor.shape for tensor in inputs),
            outputs=tuple(tensor.shape for tensor in outputs),
            input_dtypes=tuple(tensor.dtype for tensor in inputs),
            output_dtypes=tuple(tensor.dtype for tensor in outputs),
            args={
                name: from_attr(attr)
                for name, attr in self.attributes.items()
                if name not in _NOT_IN_SIGNATURE
            },
        )

    @property
    def rule(self) -> Rule:
        """The op's sharding rule.

        Ops that differ only in their layouts share one rule object, which the passes' caches rely
        on.
        """
        types = [value.type for value in (*self._operands, *self.results)]
        cached: _CachedRule | None = getattr(self, "_cached", None)
        if (
            cached is None
            or not _identical(cached.types, types)
            or cached.attributes != self.attributes
        ):
            cached = _CachedRule(self._shared_rule(), types, dict(self.attributes))
            self._cached = cached
        return cached.rule

    def _shared_rule(self) -> Rule:
        signature = self.signature
        rule = _shared_rules.get((type(self), signature))
        if rule is None:
            try:
                rule = _shared_rules[type(self), signature] = self.make_rule(signature)
            except (LookupError, TypeError, ValueError, ArithmeticError) as error:
                raise ShardirError(
                    f"missing or malformed operands or attributes ({error!r})"
                ) from None
        return rule

    def make_rule(self, signature: Signature) -> Rule:
        """Builds the rule for a signature. It is called once for all ops that share one."""
        raise NotImplementedError

    def check(self) -> None:
        if not self.results:
            raise ShardirError("expected a result")
        _ = self.rule  # making the rule checks the shapes


def _identical(left: Sequence[object], right: Sequence[object]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def assignment_for(op: RuledOp) -> Assignment:
    """Returns the assignment under which an op runs. Its layouts must satisfy its rule."""
    operands = tuple(map(layout_of, op.tensors))
    results = tuple(map(layout_of, op.results))
    found = assignment_of(op.rule, operands, results)
    if found is None:
        raise error_at(op, f"the layouts of {op.name} break its rule; run insert-reshards first")
    return found
