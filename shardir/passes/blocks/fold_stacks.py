"""The pass that has one block stand for each run of like ones, so that passes see it only once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shardir.dialects.annotations import BLOCK, SITE
from shardir.dialects.blocks.calls import block_functions, renaming_for
from shardir.dialects.blocks.renaming import is_within, state_of
from shardir.dialects.blocks.stacks import declare_stack, stacks_of
from shardir.dialects.builder import erase
from shardir.dialects.compile_stage import CompileStage, compile_stage
from shardir.dialects.default_tiles import default_tiles_of
from shardir.dialects.dist.origin import enclosing_modules, origin_of
from shardir.dialects.module import STARTUP, body_ops, functions_of
from shardir.dialects.settings import options_of
from shardir.passes.blocks.likeness import Likeness, first_site_in
from shardir.passes.blocks.ownership import ModelBlock, Ownership, run_kind
from shardir.passes.blocks.periods import find_stretches
from shardir.passes.blocks.wiring import Unlike, Wiring
from shardir.passes.inlining.inline import inline_functions
from shardir.passes.sharding.inference import is_open


@dataclass(frozen=True)
class FoldStacks(ModulePass):
    """Replaces each run of like blocks by one that stands for them all, and inlines every call.

    Acts only before `propagate`. The run becomes a `dist.stack`, and the ops and states of its first
    repeat stay, between markers. So the later passes take as long for 80 layers as for 3. The first
    and the last block of a run stay as they are. Blocks are alike if their ops and their states are,
    with their layouts, and if `recompute` and `tiles` treat them alike. Kinds that alternate, with a
    period of up to 12, make one repeat together. Blocks stay apart if one reads a value of another
    that is not the one before it.
    """

    name = "fold-stacks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        fold_stacks(op)


def fold_stacks(module: ModuleOp) -> None:
    """Does what the pass does. The blocks may be calls, or may have been inlined."""
    inline_functions(module, keeps_blocks=True)
    callees = block_functions(module)
    callers = [item for name, item in functions_of(module).items() if name not in callees]
    steps = [function for function in callers if function.sym_name.data != STARTUP]
    is_early = compile_stage(module) == CompileStage.EXPORTED and not stacks_of(module)
    if is_early and len(steps) == 1 and is_open(steps[0]) and (owners := Ownership(module)):
        _Folder(module, callers, owners).run()
    inline_functions(module)


class _Folder:
    """Sorts a module's blocks into kinds, and folds the stretches that repeat."""

    def __init__(self, module: ModuleOp, callers: Sequence[FuncOp], owners: Ownership) -> None:
        self.module = module
        self.callers = callers
        self.owners = owners
        self.callees = block_functions(module)
        self.likeness = Likeness()
        self.keys: dict[Operation, Hashable] = {}
        self.ops = defaultdict[ModelBlock, list[Operation]](list)
        self.exposed: set[ModelBlock | None] = set()
        """The blocks that have a state which an op outside them names."""
        for function in callers:
            self._read(list(function.body.block.ops))
        for callee in self.callees.values():
            self._note_exposed(callee.body.block.ops, owners.of_name(BLOCK.get(callee, ("",))[0]))

    def run(self) -> None:
        options = _OptionsByName(self.module, self.owners)
        for stem, group in groupby(sorted({*self.ops, *self.owners.states}), lambda b: b.stem):
            blocks = list(group)
            if options.spans_blocks(stem):
                continue
            kinds = [(self._kind(block), options.key(block)) for block in blocks]
            for stretch in find_stretches(kinds, list(map(self._matrices, blocks))):
                starts = range(stretch.start, stretch.stop, stretch.period)
                with suppress(Unlike):
                    self._fold([blocks[start : start + stretch.period] for start in starts])

    def _read(self, ops: list[Operation]) -> None:
        owned = zip(ops, self.owners.of_ops(ops), strict=True)
        for (block, _), pairs in groupby(owned, lambda pair: (pair[1], run_kind(pair[0]))):
            run = [op for op, _ in pairs]
            self._note_exposed(run, block)
            if block is not None:
                first_site = first_site_in(run) or 0
                self.keys |= {op: self.likeness.of_op(op, block.name, first_site) for op in run}
                self.ops[block] += run

    def _note_exposed(self, ops: Iterable[Operation], block: ModelBlock | None) -> None:
        for state in filter(None, map(state_of, ops)):
            if block is None or not is_within(state, block.name):
                self.exposed.add(self.owners.of_name(state))

    def _kind(self, block: ModelBlock) -> Hashable:
        if block in self.exposed:
            return block
        states = (self.likeness.of_state(state, block.name) for state in self.owners.states[block])
        return self.likeness.shortened((*map(self.keys.get, self.ops[block]), *states))

    def _matrices(self, block: ModelBlock) -> int:
        states = self.owners.states[block]
        return sum(state.role == "parameter" and len(state.tensor.shape) > 1 for state in states)

    def _fold(self, repeats: Sequence[Sequence[ModelBlock]]) -> None:
        repeat_of = {
            op: index for index, blocks in enumerate(repeats) for b in blocks for op in self.ops[b]
        }
        wirings = [
            Wiring(function.body.block, len(repeats), repeat_of, self.keys, self._sites_of)
            for function in self.callers
        ]
        names = [[block.name for block in blocks] for blocks in repeats]
        stack = declare_stack(self.module, names)
        for wiring in wirings:
            wiring.fold(stack.symbol)
        for block in (block for blocks in repeats[1:] for block in blocks):
            for state in self.owners.states[block]:
                erase(state)

    def _sites_of(self, op: Operation) -> list[int]:
        """Returns the site of a random op, or those of the ops that a call runs."""
        if not isinstance(op, CallOp):
            return [SITE.get(op, 0)]
        callee = self.callees[op.callee.string_value()]
        offset = renaming_for(op, callee).site_offset
        return [SITE.get(each, 0) + offset for each in callee.body.block.ops if SITE.is_on(each)]


class _OptionsByName:
    """The options that pick modules by their names, which later passes read."""

    def __init__(self, module: ModuleOp, owners: Ownership) -> None:
        options = options_of(module)
        self.recomputed = options.recomputed_modules
        self.globs = [
            *self.recomputed,
            *(options.tiles or ()),
            *map(escape, default_tiles_of(module)),
        ]
        modules = {origin_of(op).module for op in body_ops(module)} if self.globs else ()
        names = {name for innermost in modules for name in enclosing_modules(innermost)}
        self.parts = sorted(
            {name[len(block.name) :] for name in names if (block := owners.of_name(name))}
        )
        """The names of the modules within blocks, such as `.mlp`."""

    def key(self, block: ModelBlock) -> Hashable:
        """Returns a key that is equal for blocks in which each entry picks the same modules."""
        names = [block.name + part for part in self.parts]
        return tuple(fnmatchcase(name, glob) for glob in self.globs for name in names)

    def spans_blocks(self, stem: str) -> bool:
        """Returns whether a module around the blocks is recomputed as one region."""
        parents = enclosing_modules(stem.rpartition(".")[0])
        return any(fnmatchcase(parent, glob) for parent in parents for glob in self.recomputed)
