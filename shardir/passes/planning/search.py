"""The search for a plan, at one ZeRO stage and one number of microbatches.

The integer program has only a rough cost model, so its solution is a proposal. Each proposal is compiled and
estimated, as are Megatron's plan and plain data parallelism. If it needs too much memory, the program is solved again
with a smaller budget. Only a compile shows what overlaps, so for a small model the best plan's neighbours are
tried too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import expand
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import is_tensor, set_type, tensor_of, with_layout
from shardir.dialects.module import (
    body_ops,
    functions_of,
    layouts_in,
    mesh_of,
    refresh_signature,
    replace_mesh,
    states_of,
    steps_of,
)
from shardir.dialects.settings import update_options
from shardir.passes.budget.fitting import Fitter, passes_after_fitting
from shardir.passes.cost import cluster_of, estimate, room_of
from shardir.passes.driver import run_passes
from shardir.passes.pipeline import Pipeline
from shardir.passes.planning.megatron import plan_megatron
from shardir.passes.planning.problem import Problem, Variable
from shardir.passes.planning.problem_builder import ProblemBuilder
from shardir.passes.planning.solver import Solver
from shardir.passes.sharding.classes import FactorClasses
from shardir.passes.sharding.hints import resolve_hints
from shardir.passes.sharding.propagate import Propagate

ROUNDS = 4
"""How often the budget may be tightened, and how many steps a plan may take towards a better neighbour."""

NEIGHBOURS_OPS = 3000
"""The most ops that trying all of one plan's neighbours may compile."""

FOUND = "auto: the fastest plan that fits"


class Proposal(NamedTuple):
    """Layouts for some of the free variables. `why` is the reason that the report shows."""

    mesh: Mesh
    layouts: dict[Variable, Layout]
    why: str

    def apply(self, module: ModuleOp) -> None:
        if self.mesh != mesh_of(module):
            replace_mesh(module, self.mesh)
        states, functions = states_of(module), functions_of(module)
        for name, layout in self.layouts.items():
            if isinstance(name, str):
                states[name].type = with_layout(states[name].type, layout)
                states[name].why = self.why
            else:
                argument = functions[name[0]].args[name[1]]
                set_type(argument, with_layout(argument, layout))
                refresh_signature(functions[name[0]])


class Settings(NamedTuple):
    """The options that are chosen together with the layouts. `None` leaves one as the user gave it."""

    zero: int
    microbatches: int | None = None
    zero_group: int | None = None


@dataclass(frozen=True, eq=False)
class Trial:
    proposal: Proposal
    settings: Settings
    microbatches: int
    """Fewer than the settings say, if the rows do not last."""
    plain_seconds: float
    plain_bytes: int
    seconds: float
    bytes: float
    """These two are with the tiles and the recomputation that it needs. Until it is `fitted`, they are predictions."""
    fitter: Fitter | None = None

    def rank(self, room: float) -> tuple[float, float]:
        """The least is the best: the fastest that fits, or else the smallest."""
        return max(self.bytes, room), self.seconds

    def fitted(self, room: int) -> "Trial":
        if self.fitter is None:
            return self
        found = self.fitter.fit(room)
        return replace(self, seconds=found.seconds, bytes=found.bytes, fitter=None)


class Search:
    """Compiles copies of `module` under several plans. With no `axes`, only the module's own plan is tried."""

    def __init__(self, module: ModuleOp, axes: Axes, time_limit: float, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.module, self.axes, self.time_limit = module, axes, time_limit
        self.free = free_variables(module)
        self.stages = mesh_of(module).size_for(AxisRole.PIPELINE)
        """The problem covers the whole model, so its budget is the memory of one rank on each stage."""
        self.timed_out = False

    def trials(self, settings: Settings, last: bool) -> list[Trial]:
        """The plans tried at one ZeRO stage. If a later stage remains, it gives up once the smallest cannot fit."""
        if not self.axes or not self.free:
            return [self.try_plan(Proposal(mesh_of(self.module), {}, ""), settings)]
        axes = tuple(part for axis in self.axes for part in self.megatron.mesh.resolve(axis.name))
        problem = ProblemBuilder(self.unsplit, self.free, axes, settings.zero).build()
        solver, limit = Solver(problem, cluster_of(self.module), self.time_limit), room_of(self.module)
        tried = self._solve(problem, solver, settings, limit)
        if not last and solver.least_bytes > limit * self.stages and all(trial.bytes > limit for trial in tried):
            return tried
        unsplit_bytes = sum(node.count * node.strategies[0].bytes for node in problem.nodes.values())
        for proposal in self._baselines(unsplit_fits=unsplit_bytes <= limit * self.stages):
            tried.append(self.try_plan(proposal, settings, tried))
        self._try_neighbours(problem, tried, limit)
        return tried

    def _solve(self, problem: Problem, solver: Solver, settings: Settings, limit: float) -> list[Trial]:
        """Solves until a solution fits when it is compiled. Each miss cuts the budget by more than the one before."""
        mesh, budget = self.megatron.mesh, limit * self.stages
        tried: list[Trial] = []
        for _ in range(ROUNDS):
            solution = solver.solve(budget)
            self.timed_out |= solution.timed_out
            layouts = {name: solution.picks[node].results[0].seen_on(mesh) for name, node in problem.variables.items()}
            if tried and layouts == tried[-1].proposal.layouts and budget <= solver.least_bytes:
                break
            tried.append(self.try_plan(Proposal(mesh, layouts, FOUND), settings, tried))
            excess = tried[-1].plain_bytes - limit
            if excess <= 0:
                break
            budget = solution.bytes - excess * self.stages * len(tried)
        return tried

    @cached_property
    def megatron(self) -> Proposal:
        """Megatron's plan. Every proposal takes its mesh, where `tp` is split in two if there are too few KV heads."""
        module = self.module.clone()
        plan_megatron(module)
        resolve_hints(module, FactorClasses(steps_of(module)))
        layouts = {name: state.tensor.layout for name, state in states_of(module).items() if name in self.free}
        hinted: dict[Variable, Layout] = {name: layout for name, layout in layouts.items() if layout}
        return Proposal(mesh_of(module), hinted, "auto: Megatron's plan is the fastest that fits")

    @cached_property
    def unsplit(self) -> ModuleOp:
        """The module with the user's layouts alone. Ops that a split would decompose are decomposed, to cost both."""
        module = self.module.clone()
        Proposal(self.megatron.mesh, {}, "").apply(module)
        classes = FactorClasses(steps_of(module))
        held = {leaf for dims in classes.states.values() for dim in dims for leaf in dim.leaves() if not leaf.whole}
        for op, factors in classes.factors.items():
            if isinstance(op, AtenOp) and any(held.intersection(factors[i].leaves()) for i in op.rule.whole):
                expand(op)
        run_passes(module, [Propagate()])
        return module

    def _baselines(self, unsplit_fits: bool) -> Iterator[Proposal]:
        yield self.megatron
        if unsplit_fits:
            yield Proposal(mesh_of(self.module), {}, "")

    def _try_neighbours(self, problem: Problem, tried: list[Trial], limit: float) -> None:
        """Adds to `tried` the plans that differ from the best in one parameter, in all repeated layers at once."""
        mesh, nodes = self.megatron.mesh, dict.fromkeys(problem.variables.values())
        moves = [(node, strategy.results[0].seen_on(mesh)) for node in nodes for strategy in node.strategies]
        if len(moves) * sum(1 for _ in body_ops(self.module)) > NEIGHBOURS_OPS:
            return
        start = None
        for _ in range(ROUNDS):
            best = min(tried, key=lambda trial: trial.rank(limit))
            if best is start:
                return
            start = best
            for node, layout in moves:
                moved = {name: layout for name, own in problem.variables.items() if own is node}
                tried.append(self.try_plan(Proposal(mesh, best.proposal.layouts | moved, FOUND), best.settings, tried))

    def try_plan(self, proposal: Proposal, settings: Settings, tried: Sequence[Trial] = ()) -> Trial:
        """Compiles a copy of the module under `proposal`, unless one of `tried` splits alike."""
        for trial in tried:
            if _splits(trial.proposal) == _splits(proposal):
                return trial
        module = self.module.clone()
        proposal.apply(module)
        options = update_options(module, **settings._asdict())
        run_passes(module, self.pipeline.after("plan").before("fit-memory"))
        microbatches, room = mesh_of(module).size_for(AxisRole.MICROBATCH), room_of(module)
        if options.memory_limit is None and not options.drops_tensors:
            run_passes(module, passes_after_fitting(self.pipeline))
            cost = estimate(module)
            return Trial(proposal, settings, microbatches, cost.seconds, cost.peak_bytes, cost.seconds, cost.peak_bytes)
        fitter = Fitter(module, self.pipeline)
        plain = fitter.plain.seconds, fitter.plain.bytes
        if fitter.plain.bytes <= room:
            return Trial(proposal, settings, microbatches, *plain, *plain)
        return Trial(proposal, settings, microbatches, *plain, *fitter.predict(room), fitter)


def free_variables(module: ModuleOp) -> list[Variable]:
    """The parameters and arguments that nobody has placed."""
    states = (state for state in states_of(module).values() if state.role == "parameter")
    return [
        *(state.symbol for state in states if not state.tensor.layout and not state.hint),
        *(
            (function.sym_name.data, arg.index)
            for function in steps_of(module)
            for arg in function.args
            if is_tensor(arg) and not tensor_of(arg).layout
        ),
    ]


def free_axes(module: ModuleOp) -> Axes:
    """The axes that a plan may use: not those of the pipeline, nor a data axis unless the inputs leave it open."""
    taken = {axis for layout in layouts_in(module) for axis in layout.split_axes}
    open_inputs = any(not isinstance(name, str) for name in free_variables(module))
    return tuple(
        axis
        for axis in mesh_of(module).axes
        if axis.size > 1 and not axis.has_role(AxisRole.PIPELINE) and not axis.is_microbatch
        if not axis.splits_batch or (open_inputs and axis not in taken)
    )


def _splits(proposal: Proposal) -> dict[Variable, Layout]:
    return {name: layout for name, layout in proposal.layouts.items() if layout.split_axes}
