"""Builds a step's row plan: which part takes each example, and the indices of each space."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.symbols import SymbolOp, symbols_of
from shardir.dialects.dist.types import tensor_of, with_layout
from shardir.dialects.module import mesh_of, refresh_signature
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import Size, Symbol, bounds, ceildiv, estimate
from shardir.passes.cost.compute import flops_of
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.host_function import HostFunction
from shardir.passes.skipping.parts import Parts
from shardir.passes.skipping.row_sets import EVERYTHING, Window
from shardir.passes.skipping.sites import Sites, Space

EVERY_EXAMPLE = Space(EVERYTHING, None)
_LEAST_ROWS = 2
"""Kernels and inductor treat a dim of size 1 as a special case."""


class Costs(NamedTuple):
    """The flops of a step's products."""

    by_slot: Counter[Space]
    by_pair: Counter[Space]
    """Those of attention, for each query and key that it sees."""
    unpacked: float


def costs_of(facts: StepFacts, sites: Sites) -> Costs:
    by_slot: Counter[Space] = Counter()
    by_pair: Counter[Space] = Counter()
    unpacked = 0.0
    for op in facts.ops:
        flops = flops_of(op)
        if flops and (site := sites.of_ops.get(op)):
            slots = estimate(facts.host.examples)
            attention = facts.attentions.get(op)
            if site.space.length is None:
                by_slot[site.space] += round(flops / slots)
            elif attention is None:
                positions = estimate(site.axes.positions[0].window.size)
                by_slot[site.space] += round(flops / slots / positions)
            elif attention.pattern.is_self:
                by_pair[site.space] += round(flops / slots / estimate(site.space.length) ** 2)
            else:
                by_slot[site.space] += round(flops / slots / estimate(site.space.length))
        else:
            unpacked += flops
    return Costs(by_slot, by_pair, unpacked)


class PlanBuilder:
    """Emits the plan's ops as the rewrite asks for them, and passes their results to the step."""

    def __init__(
        self, step: FuncOp, batch_end: int, facts: StepFacts, sites: Sites, parts: Parts
    ) -> None:
        """The step's arguments before `batch_end` are the batch."""
        module = step.parent_op()
        assert isinstance(module, ModuleOp)
        self._module = module
        self._step = step
        self._batch_end = batch_end
        self.parts = parts
        self.host = HostFunction(step.args[:batch_end], facts.host)
        self._mesh = mesh_of(module)
        self._context_axes = self._mesh.axes_for(AxisRole.CONTEXT)
        self._is_bounded = options_of(module).memory_limit is not None
        self._symbols: dict[Space, Symbol] = {}
        self._arguments: dict[SSAValue, SSAValue] = {}
        self.prefixes = self._find_prefixes(sites)
        self.part = self._balance(facts, sites)

    def finish(self) -> None:
        """Adds the plan and its symbols to the module."""
        block = self._module.body.block
        assert block.first_op is not None
        block.insert_ops_before(list(map(SymbolOp.of, self._symbols.values())), block.first_op)
        block.insert_op_before(self.host.finished(list(self._arguments)), self._step)
        refresh_signature(self._step)

    def count(self, space: Space) -> Size:
        """Returns how many slots a part has in a space."""
        if space == EVERY_EXAMPLE and not self.parts.examples_move:
            return self.host.examples // self.parts.count
        if space not in self._symbols:
            self._symbols[space] = self._new_symbol(space)
        return self._granule(space) * self._symbols[space]

    def packed(self, space: Space) -> Sequence[SSAValue]:
        """Returns a space's source, and the table of each row's slot in its part."""
        shared = self.prefixes if space.is_shared else []
        operands = [self.host.set_of(space.rows, space.length), self.part, *shared]
        shapes = (self.parts.count, self.count(space)), self.host.grid(space.length)
        least = self._granule(space) * _least(space)
        types = [(shape, "i64") for shape in shapes]
        return self.host.emit(
            "pack", operands, types, multiple_of=self._granule(space), least=least
        )

    def argument(self, result: SSAValue, space: Space, window: Window | None = None) -> SSAValue:
        """Returns the step's argument for a result of the plan, which has the slots of `space`.

        For a space of examples, each slot may be spread over the positions in `window`.
        """
        if result not in self._arguments:
            slots = Factor(self.count(space), () if space.length is None else self._context_axes)
            spread = [Factor(window.size, self._context_axes)] if window else []
            dims = [(Factor(self.parts.count, self.parts.axes),), (slots, *spread)]
            type_ = with_layout(result, Layout.of(self._mesh, dims))
            position = self._batch_end + len(self._arguments)
            self._arguments[result] = self._step.body.block.insert_arg(type_, position)
        return self._arguments[result]

    def _granule(self, space: Space) -> int:
        """Returns what the count of slots is a multiple of, so that `cp` splits them evenly."""
        return 1 if space.length is None else math.prod(axis.size for axis in self._context_axes)

    def _new_symbol(self, space: Space) -> Symbol:
        taken = {symbol.name for symbol in (*symbols_of(self._module), *self._symbols.values())}
        stem = "examples" if space.length is None else "rows"
        name = next(name for name in (f"{stem}{number}" for number in count()) if name not in taken)
        dense = ceildiv(self.host.examples, self.parts.count) * self.host.grid(space.length)[1]
        worst = ceildiv(dense, self._granule(space))
        least = _least(space)
        most = bounds(worst)[1] if self._is_bounded else math.inf
        highest = None if most == math.inf else max(int(most), least)
        return Symbol(name, max(estimate(worst), least), min=least, max=highest)

    def _find_prefixes(self, sites: Sites) -> list[SSAValue]:
        """Returns the table of equal prefixes, in a list that is empty if nothing is shared."""
        shared = [site.space for site in sites.of_ops.values() if site.space.is_shared]
        if not shared:
            return []
        first = shared[-1]
        alone = self.host.set_of(sites.equal.alone, None)
        operands = [self.host.set_of(first.rows, first.length), alone]
        operands += map(self.host.table, sites.equal.inputs)
        types = [(self.host.grid(first.length), "i64")]
        return list(self.host.emit("prefixes", operands, types, is_causal=sites.equal.is_causal))

    def _balance(self, facts: StepFacts, sites: Sites) -> SSAValue:
        costs = costs_of(facts, sites)
        spaces = list(dict.fromkeys([*costs.by_slot, *costs.by_pair]))
        documents = self._documents(facts, sites)
        sets = [self.host.set_of(space.rows, space.length) for space in spaces]
        shape = tensor_of(documents[0]).shape if documents else self.host.grid(None)
        part, _ = self.host.emit(
            "balance",
            [*sets, *(documents or self.prefixes)],
            [(shape, "i64"), ((4,), "f64")],
            parts=self.parts.count,
            costs=tuple(costs.by_slot[space] for space in spaces),
            pair_costs=tuple(costs.by_pair[space] for space in spaces),
            other_cost=round(costs.unpacked),
            shared=tuple(space.is_shared for space in spaces),
            unit="document" if documents else "example",
            moves=self._moves(),
        )
        return part

    def _moves(self) -> str:
        if not self.parts.examples_move:
            return "never"
        return "within_bounds" if self._is_bounded else "freely"

    def _documents(self, facts: StepFacts, sites: Sites) -> list[SSAValue]:
        """Returns the table of documents in a list, if no op needs more than one at a time."""
        patterns = [each.pattern for each in facts.attentions.values()]
        lengths = {site.space.length for site in sites.of_ops.values()}
        has_one_kind = len({pattern.documents for pattern in patterns}) == 1
        if not has_one_kind or lengths != {patterns[0].length} or self.prefixes:
            return []
        return self.host.documents(patterns[0])


def _least(space: Space) -> int:
    return 1 if space.length is None else _LEAST_ROWS
