"""Finding how many of each stage's moves it takes to meet a limit.

The quick model guesses. Only a compile shows fusion, buckets and prefetching, so each guess is
compiled, and the gap between the two figures corrects the next one. A few compiles stand for
thousands of choices.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.blocks.repetition import twins_of
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.module import mesh_of, steps_of
from shardir.dialects.settings import options_of, set_options
from shardir.passes.budget.frontier import Frontier, Move
from shardir.passes.budget.layers import LayerValues
from shardir.passes.budget.lives import Lives
from shardir.passes.cost import cluster_of, estimate
from shardir.passes.cost.programs import representatives
from shardir.passes.driver import run_passes
from shardir.passes.offloading.offload_activations import offload_values
from shardir.passes.pipeline import Pipeline
from shardir.passes.searching.effort import Effort
from shardir.passes.tiling.loops import loops_of
from shardir.passes.tiling.regions import WideRegion
from shardir.passes.tiling.tile import regions_of, tile_regions
from shardir.passes.tiling.trimming import trim_sliced_rows
from shardir.passes.training.repeating import drop_values

ROUNDS = 5
"""After this many compiles, the search settles for a choice that fits, or else makes all moves."""

CLOSE = 0.98
"""Without stages, a choice that uses this share of the limit is not worth another compile."""

HEADROOM = 1.005
"""The factor on a fitted program's peak, which leaves room for what the cost model overlooks."""

Choice = tuple[int, ...]
"""For each stage, how many of its moves are made."""


class Outcome(NamedTuple):
    """What a choice compiles to: the predicted time of a step, and the peak of each stage."""

    choice: Choice
    seconds: float
    peaks: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return max(self.peaks)


class Fitter:
    """Searches for the moves with which a module meets a limit, for `fit-memory` and the planner.

    The module must have been through `tile`. Only `apply` changes it: each trial compiles a copy.
    """

    def __init__(self, module: ModuleOp, pipeline: Pipeline) -> None:
        self.module = module
        self.options = options_of(module)
        self.ranks = representatives(module)
        self._later_passes = passes_after_fitting(pipeline)
        self._outcomes: dict[tuple[Choice, int | None], Outcome] = {}

    @cached_property
    def plain(self) -> Outcome:
        """The outcome with no tiles and no recomputation but the user's."""
        return self._compiled((0,) * len(self.ranks), None)

    @cached_property
    def moves(self) -> list[list[Move]]:
        """The moves of each stage, in order. Their values and regions are those of `_model`."""
        step = steps_of(self._model)[0]
        ops = list(step.body.block.ops)
        free = set(ops).difference(*(region.cuts for region in self._regions))
        repeats = {region: len(loops_of(region, ops, free)) > 1 for region in self._regions}
        cluster = cluster_of(self.module)
        moves = []
        for coords in self.ranks:
            lives = Lives(step.body.block, coords, _in_flight(self.module, coords))
            moves.append(list(Frontier(lives, repeats, self.options, cluster)))
        return moves

    @cached_property
    def _model(self) -> ModuleOp:
        """A copy of the module, whose slices have moved out of the way of tiles."""
        return self._trimmed(self.module.clone())

    def _trimmed(self, module: ModuleOp) -> ModuleOp:
        if self.options.chooses_tiles:
            trim_sliced_rows(steps_of(module)[0])
        return module

    @cached_property
    def _regions(self) -> list[WideRegion]:
        return regions_of(steps_of(self._model)[0]) if self.options.chooses_tiles else []

    def predict(self, limit: float, known: Outcome | None = None) -> tuple[float, float]:
        """Returns the seconds and the peak of the first choice that should fit, or else of the
        last.

        They are extrapolated from the outcome `known`, without a compile.
        """
        known = known or self.plain
        choice = self._guess(limit, known)
        peaks: list[float] = []
        added_seconds: list[float] = []
        stages = zip(self.moves, known.choice, choice, known.peaks, strict=True)
        for moves, old, new, peak in stages:
            totals = list(accumulate(move.seconds for move in moves))
            peaks.append(peak + moves[new].peak - moves[old].peak)
            added_seconds.append(totals[new] - totals[old])
        microbatches = mesh_of(self.module).size_for(AxisRole.MICROBATCH)
        return known.seconds + max(added_seconds) * microbatches, max(peaks)

    def fit(self, limit: int, effort: Effort) -> Outcome:
        """Returns the outcome of the fewest moves that fit, or else of all.

        Prefetching is cut back only if the moves are not enough.
        """
        found = self._search(limit, effort, overlap_limit=None)
        if found.bytes <= limit or not self.options.memory_limit:
            return found
        return self._search(limit, effort, overlap_limit=limit)

    def apply(self, choice: Choice, module: ModuleOp) -> dict[str, int]:
        """Makes the moves in the module or a copy of it.

        Returns the number of tiles by region name.
        """
        if not any(choice):
            return {}
        made = self.made(choice)
        step = steps_of(self._trimmed(module))[0]
        values = dict(zip(_results_of(self._model), _results_of(module), strict=True))
        counts = {move.region: move.tiles for move in made if move.region}
        wide = {value for region in counts for value in region.wide}
        layers = LayerValues(module, values, made[-1])

        def dropped(offloads: bool) -> dict[SSAValue, None]:
            drops = (
                (life.value, m.repeat) for m in made if m.offloads == offloads for life in m.dropped
            )
            return {
                layers.copy_of(value, repeat): None for value, repeat in drops if value not in wide
            }

        drop_values(step.body.block, dropped(offloads=False))
        offload_values(step.body.block, dropped(offloads=True))
        # Repeated ops may have joined a region, so it is found again.
        wanted = {
            copy: count
            for region, count in counts.items()
            for copy in layers.copies_of(region.first)
        }
        found = regions_of(step) if wanted else []
        chosen = {
            region: wanted[value] for region in found for value in region.wide if value in wanted
        }
        stacks = stacks_of(module)
        names = {
            name: count
            for region, count in chosen.items()
            for name in twins_of(stacks, region.name)
        }
        tile_regions(step, chosen)
        return names

    def made(self, choice: Choice) -> list[Move]:
        """Returns the moves that a choice stands for, of all stages."""
        return [
            move
            for moves, count in zip(self.moves, choice, strict=True)
            for move in moves[: count + 1]
        ]

    def _search(self, limit: int, effort: Effort, overlap_limit: int | None) -> Outcome:
        """Returns the best outcome of a few compiles, in which `overlap` aims at `overlap_limit`.

        For each stage it keeps the most moves that were too few and the fewest that were enough,
        and the next guess must lie between them.
        """
        known = best = self._compiled(self.plain.choice, overlap_limit)
        if known.bytes <= limit:
            return known
        ends = [len(moves) - 1 for moves in self.moves]
        too_few = [-1] * len(ends)
        enough = [end + 1 for end in ends]
        for turn in range(ROUNDS + 1):
            for stage, (count, peak) in enumerate(zip(known.choice, known.peaks, strict=True)):
                if peak <= limit:
                    enough[stage] = min(enough[stage], count)
                else:
                    too_few[stage] = max(too_few[stage], count)
            guess = self._guess(limit, known) if turn < ROUNDS else ends
            bounds = zip(guess, too_few, enough, ends, strict=True)
            choice = tuple(min(max(count, low + 1), high, end) for count, low, high, end in bounds)
            is_repeat = (choice, overlap_limit) in self._outcomes
            if is_repeat and turn < ROUNDS and best.bytes <= limit:
                break
            if best.bytes <= limit and effort.must_hurry():
                break
            effort.begin(f"choice {len(self._outcomes)}")
            known = self._compiled(choice, overlap_limit)
            if best.bytes > limit or (known.bytes <= limit and known.seconds < best.seconds):
                best = known
            if CLOSE * limit <= best.bytes <= limit and len(ends) == 1:
                break
        return best

    def _guess(self, limit: float, known: Outcome) -> Choice:
        """Returns the fewest moves that fit by the quick model, as corrected by `known`."""
        guess = []
        for moves, count, peak in zip(self.moves, known.choice, known.peaks, strict=True):
            room = limit - peak + moves[count].peak
            fitting = (index for index, move in enumerate(moves) if move.peak <= room)
            guess.append(next(fitting, len(moves) - 1))
        return tuple(guess)

    def _compiled(self, choice: Choice, overlap_limit: int | None) -> Outcome:
        key = choice, overlap_limit
        if key not in self._outcomes:
            self._outcomes[key] = self._compile(choice, overlap_limit)
        return self._outcomes[key]

    def _compile(self, choice: Choice, overlap_limit: int | None) -> Outcome:
        module = self.module.clone()
        self.apply(choice, module)
        set_options(module, replace(self.options, memory_limit=overlap_limit))
        run_passes(module, self._later_passes)
        cost = estimate(module)
        peaks = dict(zip(map(repr, cost.programs.ranks), map(sum, cost.peaks), strict=True))
        # With a limit of its own, `overlap` aims at that limit exactly.
        scale = HEADROOM if any(choice) and overlap_limit is None else 1
        by_stage = (peaks.get(repr(coords), cost.peak_bytes) for coords in self.ranks)
        return Outcome(choice, cost.seconds, tuple(int(scale * peak) for peak in by_stage))


def passes_after_fitting(pipeline: Pipeline) -> Pipeline:
    """Returns the passes that take a candidate from `fit-memory` to where it can be costed."""
    return pipeline.after("fit-memory").before("verify-sharding")


def _results_of(module: ModuleOp) -> Sequence[SSAValue]:
    return [result for op in steps_of(module)[0].body.block.ops for result in op.results]


def _in_flight(module: ModuleOp, coords: Coords) -> int:
    """Returns about how many microbatches a stage has begun and not finished."""
    mesh = mesh_of(module)
    microbatches = mesh.size_for(AxisRole.MICROBATCH)
    if options_of(module).schedule == "gpipe":
        return microbatches
    stage = sum(coords[axis.name] for axis in mesh.axes_for(AxisRole.PIPELINE))
    return min(microbatches, mesh.size_for(AxisRole.PIPELINE) - stage)
