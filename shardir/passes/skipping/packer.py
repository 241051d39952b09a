"""Rewrites a step so that each op runs on the rows of its site."""

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import copy_of
from shardir.dialects.dist.types import tensor_of, tensor_type
from shardir.passes.dead_code import erase_superseded
from shardir.passes.skipping.attentions import Attention
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.frames import Frame, viewed
from shardir.passes.skipping.lines import Stretch
from shardir.passes.skipping.moves import Held, Moves, Reading
from shardir.passes.skipping.packed_attention import PackedAttentions
from shardir.passes.skipping.plan_builder import PlanBuilder
from shardir.passes.skipping.sites import Site, Sites, Space


class Packer:
    """Emits the packed form of each op before it, and at the end erases the dense ones."""

    def __init__(self, facts: StepFacts, sites: Sites, plan: PlanBuilder) -> None:
        self._facts = facts
        self._sites = sites.of_ops
        self._moves = Moves(plan)
        self._attentions = PackedAttentions(plan)

    def run(self) -> None:
        for op in self._facts.ops:
            if isinstance(op, AtenOp) and op in self._sites:
                self._pack(op, self._sites[op])
            else:
                self._unpack_operands(op)
        erase_superseded([op for op in self._facts.ops if op in self._sites])

    def _unpack_operands(self, op: Operation) -> None:
        b = AtenBuilder(op)
        for index, value in enumerate(op.operands):
            if value in self._moves.held:
                op.operands[index] = self._moves.provide(b, value, self._own(value), None, False)

    def _own(self, value: SSAValue) -> Reading:
        """Returns where a value has its rows, by its own marks."""
        marks = self._facts.marks
        examples = marks.examples.get(value, [None])[0]
        positions = list(marks.positions.get(value, {}).items())
        if len(positions) != 1:
            return Reading(examples, None, None)
        stretch, mark = positions[0]
        return Reading(examples, stretch, mark.window(stretch))

    def _pack(self, op: AtenOp, site: Site) -> None:
        b = AtenBuilder(op)
        attention = self._facts.attentions.get(op)
        if attention and site.space.length is not None:
            self._pack_attention(b, attention, site)
            return
        operands = [self._operand(b, op, site, index) for index in range(len(op.operands))]
        is_slice = site.space.length is not None and site.axes.positions[0].line.slice
        results = operands if is_slice else self._retyped(b, op, site, operands)
        for index, (result, packed) in enumerate(zip(op.results, results, strict=True)):
            if site.axes.has_rows(len(op.operands) + index):
                self._moves.held[result] = Held(packed, site.space, bool(site.sums))
            else:
                result.replace_all_uses_with(packed)

    def _pack_attention(self, b: AtenBuilder, attention: Attention, site: Site) -> None:
        def space_at(index: int) -> Space:
            return site.keys if attention.is_by_key(index) else site.space

        op = attention.op
        operands = [
            self._moves.provide(b, value, self._own(value), space_at(index), index in site.sums)
            for index, value in enumerate(op.operands)
            if not attention.is_mask(index)
        ]
        results = self._attentions.emit(b, attention, site, operands)
        for index, result in enumerate(op.results):
            space = space_at(len(op.operands) + index)
            self._moves.held[result] = Held(results[index], space, bool(site.sums))

    def _retyped(
        self, b: AtenBuilder, op: AtenOp, site: Site, operands: list[SSAValue]
    ) -> list[SSAValue]:
        types = []
        for index, result in enumerate(op.results, len(op.operands)):
            reading = self._reading(site, index)
            shape, dtype, _ = tensor_of(result)
            frame = Frame.of(shape, reading.examples, reading.positions)
            types.append(tensor_type(frame.shape(self._moves.extent(site.space, reading)), dtype))
        return list(b.insert(copy_of(op, operands, types)).results)

    def _reading(self, site: Site, index: int) -> Reading:
        """Returns where an op has its rows in its tensor at `index`."""
        examples = site.axes.examples[index]
        if site.space.length is None:
            return Reading(examples, None, None)
        (along,) = site.axes.positions
        return Reading(examples, along[index], along.window_at(index))

    def _operand(self, b: AtenBuilder, op: AtenOp, site: Site, index: int) -> SSAValue:
        value = op.operands[index]
        reading = self._reading(site, index)
        if reading.examples is None and reading.positions is None:
            is_packed = value in self._moves.held
            return (
                self._moves.provide(b, value, self._own(value), None, False) if is_packed else value
            )
        if site.space.length is None and value in self._moves.held:
            reading = self._own(value)
        elif site.space.length is not None and reading.positions is None:
            value, reading = self._with_positions(b, op, site, index)
        return self._moves.provide(b, value, reading, site.space, index in site.sums)

    def _with_positions(
        self, b: AtenBuilder, op: AtenOp, site: Site, index: int
    ) -> tuple[SSAValue, Reading]:
        """Returns an operand that an op broadcasts over the positions, with the dim for those."""
        value = op.operands[index]
        examples = site.axes.examples[index]
        positions = site.axes.positions[0][len(op.operands)]
        assert examples is not None and positions is not None
        missing = len(tensor_of(op.results[0]).shape) - len(tensor_of(value).shape)
        if missing:
            held = self._moves.held.get(value)
            value = b.aten("view", value, shape=(1,) * missing + tensor_of(value).shape)
            if held:
                shape = (1,) * missing + tensor_of(held.value).shape
                self._moves.held[value] = held._replace(value=viewed(b, held.value, shape))
        examples = examples._replace(dim=examples.dim + missing)
        return value, Reading(examples, Stretch(positions.dim, 1, 1), None)
