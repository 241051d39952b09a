"""The `aten` ops, and the one way to define them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import TYPE_CHECKING, ClassVar

from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import Pure

from shardir.dialects.attributes import from_attr
from shardir.dialects.base import Op
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.traits import Random, RandomIfMarked
from shardir.errors import ShardirError

if TYPE_CHECKING:
    from shardir.dialects.aten.local import Shard
    from shardir.dialects.builder import Builder

RuleFunction = Callable[[Signature], Rule]
Values = SSAValue | Sequence[SSAValue]

_BOOKKEEPING = frozenset({"origin", "site", "rng_state"})
"""Attributes that differ from op to op, and would keep each from sharing its rule."""

_OWN = _BOOKKEEPING | {"target", "rule", "random", "replicated", "stream", "microbatch"}


def attribute_for(parameter: str) -> str:
    """The name of a schema's parameter in the IR. One that the compiler uses itself takes an underscore."""
    return f"{parameter}_" if parameter.rstrip("_") in _OWN else parameter


@dataclass(frozen=True)
class Definition:
    """What the compiler knows of an op."""

    rule: RuleFunction
    overloads: tuple[str, ...] = ("default",)
    """The ATen overloads that the rule is right for. The back end calls the one that the arguments fit.

    There are none if no ATen op has this signature, and then the back end has a lowering for it.
    """
    shape_arg: str | None = None
    """The argument that holds the first result's shape. The IR leaves it out, since the type says it."""
    view: bool = False
    """The results may share memory with the first operand, and cost nothing."""
    random: bool = False
    local: Callable[[Shard], Values | None] | None = None
    """Emits one rank's part, where that takes other arguments. Returns None to run the op as it is."""
    expansion: Callable[[Builder, AtenOp], Sequence[SSAValue] | None] | None = None
    """The op in plainer ones, which `propagate` prefers to gathering a factor that the rule keeps whole.

    Returns None, having emitted nothing, where it has no plainer form.
    """


class RuledOp(Op):
    """An op that computes on tensors, under a sharding rule."""

    _rules: ClassVar[dict[object, Rule]] = {}
    _known: tuple[Rule, list[Attribute], dict[str, Attribute]] | None = None
    """The rule, with the types and attributes that it was found for. Passes change those in place."""

    @property
    def tensors(self) -> list[SSAValue]:
        """The operands that the rule speaks of: all but the hyperparameters."""
        return [operand for operand in self._operands if is_tensor(operand)]

    @property
    def signature(self) -> Signature:
        inputs, outputs = [tensor_of(v) for v in self.tensors], [tensor_of(v) for v in self.results]
        shapes = tuple(t.shape for t in inputs), tuple(t.shape for t in outputs)
        args = {name: from_attr(attr) for name, attr in self.attributes.items() if name not in _BOOKKEEPING}
        return Signature(*shapes, tuple(t.dtype for t in inputs), tuple(t.dtype for t in outputs), args)

    @property
    def rule(self) -> Rule:
        """Ops that differ only in their layouts share one rule object, which the passes' caches rely on."""
        types = [value.type for value in (*self._operands, *self.results)]
        known = self._known
        if known is None or not (_identical(known[1], types) and known[2] == self.attributes):
            known = self._known = self._shared_rule(), types, dict(self.attributes)
        return known[0]

    def _shared_rule(self) -> Rule:
        key = (type(self), signature := self.signature)
        if (rule := self._rules.get(key)) is None:
            try:
                rule = self._rules[key] = self.make_rule(signature)
            except (LookupError, TypeError, ValueError, ArithmeticError) as error:
                raise ShardirError(f"missing or malformed operands or attributes ({error!r})") from None
        return rule

    def make_rule(self, signature: Signature) -> Rule:
        raise NotImplementedError

    def check(self) -> None:
        if not self.results:
            raise ShardirError("expected a result")
        _ = self.rule


def _identical(left: Sequence[object], right: Sequence[object]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


class AtenOp(RuledOp):
    """A functional ATen op.

    The operands are its tensor arguments, in the schema's order, and the rest are attributes with the
    schema's names. An optional tensor that is absent is the attribute `none`. A list of tensors is an
    attribute with one boolean an entry, false for None; without it the list takes all remaining operands.
    The result type stands for `dtype`. A result that `output_mask` turns off is left out.
    With `replicated = true` every rank computes the whole result.
    """

    traits = traits_def(Pure())
    definition: ClassVar[Definition]

    @property
    def tensors(self) -> list[SSAValue]:
        return list(self._operands)

    @property
    def has_rule(self) -> bool:
        return True

    @property
    def is_random(self) -> bool:
        """Attention is random only if it draws its own dropout mask, and then it has a `site`."""
        return self.definition.random or "site" in self.attributes

    def make_rule(self, signature: Signature) -> Rule:
        return signature.replicated() if signature.args.get("replicated") else self.definition.rule(signature)


def _declared_rule(op: Signature) -> Rule:
    if not isinstance(op.args["target"], str):
        raise ShardirError("'target' is the name of an op")
    declared = dict(op.args.get("rule", {}))
    return op.rule(declared.pop("spec"), **declared) if declared else op.replicated()


class CallOp(AtenOp):
    """Any other op: `aten.call(%x) {target = "mylib.norm.default", rule = {spec = "ij->ij"}}`.

    `rule` holds the arguments of `Signature.rule`. Without one the op runs replicated.
    """

    name = "aten.call"
    traits = traits_def(RandomIfMarked())
    definition = Definition(_declared_rule)

    @property
    def has_rule(self) -> bool:
        return "rule" in self.attributes

    @property
    def is_random(self) -> bool:
        return bool(self.arg("random"))


OPS: dict[str, type[AtenOp]] = {"call": CallOp}
"""Every op, by its name without the dialect's."""


def define(
    *names: str, shape_arg: str | None = None, view: bool = False, random: bool = False, native: bool = True
) -> Callable[[RuleFunction], RuleFunction]:
    """Gives a rule to ops. A name is `mm` for the default overload, or `add.Tensor,Scalar` for others.

    An op that is not `native` is the compiler's own.
    """

    def register(rule: RuleFunction) -> RuleFunction:
        for spelled in names:
            name, _, overloads = spelled.partition(".")
            assert name not in OPS, f"aten.{name} has two rules"
            listed = tuple((overloads or "default").split(",")) if native else ()
            definition = Definition(rule, listed, shape_arg, view, random)
            traits = traits_def(Random() if random else Pure())
            fields = {"name": f"aten.{name}", "definition": definition, "traits": traits}
            OPS[name] = type(f"aten.{name}", (AtenOp,), fields)
        return rule

    return register


def local(*names: str) -> Callable[[Callable[[Shard], Values | None]], None]:
    """Gives ops their `Definition.local`."""
    return lambda function: _amend(names, local=function)


def expansion(*names: str) -> Callable[[Callable[[Builder, AtenOp], Sequence[SSAValue] | None]], None]:
    """Gives ops their `Definition.expansion`."""
    return lambda function: _amend(names, expansion=function)


def _amend(names: Sequence[str], **fields: object) -> None:
    for name in names:
        OPS[name].definition = replace(OPS[name].definition, **fields)
