"""The class of the `aten` ops, and `@define`, the one way to add one.

`@define` makes a subclass of `AtenOp` for each name, with a `Definition` that holds the op's rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import MemoryWriteEffect, OpTrait, Pure

from shardir.dialects.annotations import LOSSY, REPLICATED, SITE
from shardir.dialects.aten.result_dtypes import check_dtypes
from shardir.dialects.aten.schema import (
    COMPILER_ATTRIBUTES,
    Schema,
    SchemaMatch,
    bind,
    torch_schemas,
)
from shardir.dialects.base import Op
from shardir.dialects.dist.types import is_float, is_tensor, tensor_of
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.traits import Random, RandomIfMarked
from shardir.support.errors import ShardirError

RuleFunction = Callable[[Signature], Rule]
Values = SSAValue | Sequence[SSAValue]


@dataclass(frozen=True)
class Definition:
    """What the compiler knows of an op."""

    rule: RuleFunction
    overloads: tuple[str, ...] = ("default",)
    """The ATen overloads that the rule is right for.

    The back end calls the one that the arguments fit. There are none if no ATen op has this
    signature, and then the back end has a lowering for the op.
    """
    own_schema: Schema | None = None
    """The schema of an op without overloads, which is the compiler's own."""
    hints: tuple[str, ...] = ()
    """Flags that only the rule reads. They are no arguments of the kernel."""
    shape_arg: str | None = None
    """The argument that holds the first result's shape.

    The IR leaves it out, since the type says it.
    """
    view: bool = False
    """Whether the results may share memory with the first operand, and so cost nothing."""
    random: bool = False
    local: Callable[..., Values | None] | None = None
    """The op's local lowering, which `@local` sets."""
    expansion: Callable[..., Sequence[SSAValue] | None] | None = None
    """The op's decomposition into simpler ops, which `@expansion` sets."""
    constrains_plan: bool = True
    """False if running it whole is so cheap that a plan may split what it keeps whole."""


class AtenOp(RuledOp, Op):
    """A functional ATen op.

    The operands are its tensor arguments, in the schema's order. The other arguments are attributes
    with the schema's names, with these conventions:

    - An optional tensor that is absent is the attribute `none`.
    - A list of tensors is an attribute with one boolean an entry, false for None. Without the
      attribute, the list takes all remaining operands.
    - The result type stands for `dtype`. A result that `output_mask` turns off is left out.
    - With `replicated = true` every rank computes the global result.
    - Attributes with a dot in their name are users' own.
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
        """Whether the op uses random numbers.

        Attention does if it makes its own dropout mask, and then it has a `site`.
        """
        return self.definition.random or SITE.is_on(self)

    @property
    def is_pointwise(self) -> bool:
        return self.definition.rule.__module__.endswith(".pointwise")

    def make_rule(self, signature: Signature) -> Rule:
        if signature.args.get(REPLICATED.name):
            return signature.replicated()
        if signature.args.get(LOSSY.name):
            return self._lossy_rule(signature)
        return self.definition.rule(signature)

    def _lossy_rule(self, signature: Signature) -> Rule:
        """Returns the rule of a cast that lets a partial sum through, although it rounds."""
        dtypes = (*signature.input_dtypes, *signature.output_dtypes)
        if self.name != "aten.to" or not all(map(is_float, dtypes)):
            raise ShardirError("only an aten.to between floating-point types can be lossy")
        return replace(self.definition.rule(signature), linear=(frozenset({0}),))

    def bound_to(self, schemas: Sequence[Schema]) -> SchemaMatch:
        """Returns the op's arguments, bound to the one of `schemas` that they fit best.

        It raises a `ShardirError` if they fit none.
        """
        skipped = (*COMPILER_ATTRIBUTES, *self.definition.hints)
        arguments = {
            name: value
            for name, value in self.args.items()
            if name not in skipped and "." not in name
        }
        shape_arg = self.definition.shape_arg
        if shape_arg is not None:
            if shape_arg in arguments:
                raise ShardirError(
                    f"the result's type stands for {shape_arg!r}; leave the attribute out"
                )
            arguments[shape_arg] = tensor_of(self.results[0]).shape
        return bind(schemas, self.operands, arguments, len(self.results))

    def check(self) -> None:
        if not self.results or not all(map(is_tensor, (*self.operands, *self.results))):
            raise ShardirError("expected a result, and that all operands and results are tensors")
        if schemas := self._schemas():
            dtypes = [tensor_of(result).dtype for result in self.results]
            check_dtypes(self.bound_to(schemas), dtypes, self.is_pointwise)
        super().check()

    def _schemas(self) -> list[Schema]:
        if self.definition.own_schema is not None:
            return [self.definition.own_schema]
        name = self.name.removeprefix("aten.")
        return [torch_schemas()[f"{name}.{overload}"] for overload in self.definition.overloads]


def _declared_rule(op: Signature) -> Rule:
    """Returns the rule that an `aten.call` has in its attribute `rule`."""
    if not isinstance(op.args["target"], str):
        raise ShardirError("'target' is the name of an op")
    declared = dict(op.args.get("rule", {}))
    return op.rule(declared.pop("spec"), **declared) if declared else op.replicated()


class CallOp(AtenOp):
    """Calls any torch op that the dialect does not define.

        aten.call(%x) {target = "mylib.norm.default", rule = {spec = "ij->ij"}}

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

    def _schemas(self) -> list[Schema]:
        return []  # only torch knows the target's, so the back end checks against it


OPS: dict[str, type[AtenOp]] = {"call": CallOp}
"""Every op, by its name without the dialect's."""


def define(
    *names: str,
    shape_arg: str | None = None,
    view: bool = False,
    random: bool = False,
    may_be_random: bool = False,
    raises: bool = False,
    own: str | None = None,
    hints: tuple[str, ...] = (),
) -> Callable[[RuleFunction], RuleFunction]:
    """Defines ops, with the decorated function as their rule.

    A name is `mm` for the default overload, or `add.Tensor,Scalar` for others. An op that
    `may_be_random` is random when it has a `site`, and one that `raises` stays even if it is unused.
    An op of the compiler's `own` is given its schema, as in `(self: Tensor, dim: int = ...) -> 1`.
    `Definition` explains the other arguments.
    """

    def register(rule: RuleFunction) -> RuleFunction:
        for entry in names:
            name, _, overloads = entry.partition(".")
            assert name not in OPS, f"aten.{name} has two rules"
            listed = () if own else tuple((overloads or "default").split(","))
            own_schema = Schema.parse(name + own) if own else None
            definition = Definition(rule, listed, own_schema, hints, shape_arg, view, random)
            traits = traits_def(MemoryWriteEffect() if raises else _effect(random, may_be_random))
            fields = {"name": f"aten.{name}", "definition": definition, "traits": traits}
            OPS[name] = type(f"aten.{name}", (AtenOp,), fields)
        return rule

    return register


def _effect(random: bool, may_be_random: bool) -> OpTrait:
    if random:
        return Random()
    return RandomIfMarked() if may_be_random else Pure()


def amend(names: Sequence[str], **fields: object) -> None:
    """Sets fields of the `Definition` of ops that are already defined."""
    for name in names:
        OPS[name].definition = replace(OPS[name].definition, **fields)
