"""The search for layouts, at one ZeRO stage and one number of microbatches.

The integer program has only a rough cost model, so its solution is a proposal. Each proposal is
compiled and estimated, as are Megatron's plan and plain data parallelism. If it needs too much
memory, the program is solved again with a smaller budget. Only a compile shows what overlaps, so
for a small model the best plan's neighbours are tried too.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import expand
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.module import body_ops, mesh_of, states_of, steps_of
from shardir.passes.cost import cluster_of, room_of
from shardir.passes.driver import run_passes
from shardir.passes.pipeline import Pipeline
from shardir.passes.planning.megatron import plan_megatron
from shardir.passes.planning.problem import Problem
from shardir.passes.planning.problem_builder import ProblemBuilder
from shardir.passes.planning.solver import Solver
from shardir.passes.planning.trials import Proposal, Trial, TrialOptions, compile_trial
from shardir.passes.planning.variables import Variable, free_variables
from shardir.passes.searching.copies import copy_for_trials
from shardir.passes.searching.effort import Effort
from shardir.passes.sharding.classes import FactorClasses
from shardir.passes.sharding.hints import resolve_hints
from shardir.passes.sharding.propagate import Propagate

ROUNDS = 4
"""How often the budget may be tightened, and how many steps a plan may take to a neighbour."""

MOST_OPS_FOR_NEIGHBOURS = 3000
"""The most ops that trying all of one plan's neighbours may compile."""

_WORTH_ANOTHER_SOLVE = 0.5
"""The least share of a plan's excess bytes that other layouts must be able to save."""

_WHY_FOUND = "auto: the fastest plan that fits"


class PlanSearch:
    """Compiles copies of `module` under several plans. With no `axes`, only its own is tried."""

    def __init__(self, module: ModuleOp, axes: Axes, effort: Effort, pipeline: Pipeline) -> None:
        self.module = copy_for_trials(module, pipeline)
        self.axes = axes
        self.effort = effort
        self.pipeline = pipeline
        self.free = free_variables(module)
        self.room = room_of(module)
        """The bytes that a rank may use."""
        self.stages = mesh_of(module).size_for(AxisRole.PIPELINE)
        self.budget = self.room * self.stages
        """The problem covers the whole model, so it has the memory of one rank on each stage."""
        self._numbers = count(1)
        self._losers: list[dict[Variable, Layout]] = []
        """The plans that were both slower and larger than another, at a lower ZeRO stage."""

    def trials(self, options: TrialOptions, is_last_stage: bool) -> list[Trial]:
        """Returns the plans tried at one ZeRO stage.

        If a higher stage remains, it gives up as soon as it is clear that no plan fits at this one.
        """
        if not self.axes or not self.free:
            return [self.try_plan(self._as_written, options)]
        mesh = self._megatron.mesh
        axes = tuple(part for axis in self.axes for part in mesh.resolve(axis.name))
        problem = ProblemBuilder(self._unsplit, self.free, axes, options.zero).build()
        solver = Solver(problem, cluster_of(self.module))
        tried = self._solve(problem, solver, options)
        none_fits = all(trial.bytes > self.room for trial in tried)
        if tried and none_fits and solver.least_bytes > self.budget and not is_last_stage:
            return tried
        for proposal in self._baselines(problem):
            if not (tried and self._has_lost(proposal)):
                tried.append(self.try_plan(proposal, options, tried))
        self._try_neighbours(problem, tried)
        self._losers += [
            trial.proposal.splits for trial in tried if any(each.beats(trial) for each in tried)
        ]
        return tried

    def try_plan(
        self, proposal: Proposal, options: TrialOptions, tried: Sequence[Trial] = ()
    ) -> Trial:
        """Returns the trial of `proposal`: one of `tried` if it splits alike, or else a new one."""
        splits = proposal.splits
        if known := next((trial for trial in tried if trial.proposal.splits == splits), None):
            return known
        self.effort.begin(f"plan {next(self._numbers)}, {options}".rstrip(", "))
        return compile_trial(self.module, proposal, options, self.pipeline)

    def best_of(self, trials: Iterable[Trial]) -> Trial:
        """Returns the fastest that fits, or else the smallest. The first wins a tie."""
        return min(trials, key=lambda trial: trial.score(self.room))

    def _solve(self, problem: Problem, solver: Solver, options: TrialOptions) -> list[Trial]:
        """Solves until a solution fits when it is compiled, and returns the trials of them all."""
        mesh = self._megatron.mesh
        budget = self.budget
        tried: list[Trial] = []
        for _ in range(ROUNDS):
            if tried and self.effort.must_hurry():
                break
            solution = solver.solve(budget, self.effort.seconds_left)
            if solution.timed_out:
                self.effort.cut_short()
            layouts = {
                variable: solution.picks[node].results[0].seen_on(mesh)
                for variable, node in problem.variables.items()
            }
            proposal = Proposal(mesh, layouts, _WHY_FOUND)
            if self._has_lost(proposal):
                break
            tried.append(self.try_plan(proposal, options, tried))
            excess = tried[-1].plain_bytes - self.room
            if excess <= 0 or budget <= solver.least_bytes:  # no smaller budget gives another plan
                break
            most_saved = (solution.bytes - solver.least_bytes) / self.stages
            if tried[-1].bytes <= self.room and most_saved < _WORTH_ANOTHER_SOLVE * excess:
                break  # any plan would need nearly the same tiles and recomputation
            # Each miss cuts the budget by more than the one before.
            budget = solution.bytes - excess * self.stages * len(tried)
        return tried

    def _has_lost(self, proposal: Proposal) -> bool:
        return proposal.splits in self._losers

    def _baselines(self, problem: Problem) -> Iterator[Proposal]:
        """Yields the plans that a user would try by hand."""
        yield self._megatron
        unsplit_bytes = sum(
            node.count * node.strategies[0].bytes for node in problem.nodes.values()
        )
        if unsplit_bytes <= self.budget:
            yield self._as_written

    def _try_neighbours(self, problem: Problem, tried: list[Trial]) -> None:
        """Adds to `tried` the plans that differ from the best in one parameter of every layer."""
        mesh = self._megatron.mesh
        changes = self._single_changes(problem)
        ops = sum(1 for _ in body_ops(self.module))
        if len(changes) * ops > MOST_OPS_FOR_NEIGHBOURS:
            return
        previous = None
        for _ in range(ROUNDS):
            best = self.best_of(tried)
            if best is previous:
                return
            previous = best
            for change in changes:
                if self.effort.must_hurry():
                    return
                neighbour = Proposal(mesh, best.proposal.layouts | change, _WHY_FOUND)
                tried.append(self.try_plan(neighbour, best.options, tried))

    def _single_changes(self, problem: Problem) -> list[dict[Variable, Layout]]:
        """Returns each way to lay out the variables that share one node of the problem."""
        changes: list[dict[Variable, Layout]] = []
        for node in dict.fromkeys(problem.variables.values()):
            variables = [name for name, own in problem.variables.items() if own is node]
            for strategy in node.strategies:
                layout = strategy.results[0].seen_on(self._megatron.mesh)
                changes.append(dict.fromkeys(variables, layout))
        return changes

    @property
    def _as_written(self) -> Proposal:
        return Proposal(mesh_of(self.module), {}, "")

    @cached_property
    def _megatron(self) -> Proposal:
        """Returns Megatron's plan.

        All solutions take its mesh, which splits `tp` for too few KV heads.
        """
        module = self.module.clone()
        plan_megatron(module)
        resolve_hints(module, FactorClasses(steps_of(module)))
        layouts: dict[Variable, Layout] = {
            name: state.tensor.layout
            for name, state in states_of(module).items()
            if name in self.free and state.tensor.layout
        }
        return Proposal(mesh_of(module), layouts, "auto: Megatron's plan is the fastest that fits")

    @cached_property
    def _unsplit(self) -> ModuleOp:
        """The module that the problem is read from: propagated with the user's layouts alone."""
        module = self.module.clone()
        Proposal(self._megatron.mesh, {}, "").apply(module)
        _expand_ops_that_would_gather(module)
        run_passes(module, [Propagate()])
        return module


def _expand_ops_that_would_gather(module: ModuleOp) -> None:
    """Expands the ops that `propagate` would if a state were split, so that both are costed."""
    classes = FactorClasses(steps_of(module))
    state_dims = (dim for dims in classes.states.values() for dim in dims)
    splittable = {leaf for dim in state_dims for leaf in dim.leaves() if not leaf.whole}
    for op, factors in classes.factors.items():
        needed_whole = (leaf for index in op.rule.whole for leaf in factors[index].leaves())
        if isinstance(op, AtenOp) and not splittable.isdisjoint(needed_whole):
            expand(op)
