"""Finding how many of each stage's moves it takes to meet a limit.

The quick model guesses. Only a compile shows fusion, buckets and prefetching, so each guess is compiled, and the gap
between the two figures corrects the next one. A few compiles stand for thousands of choices.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.module import mesh_of, steps_of
from shardir.dialects.settings import options_of, set_options
from shardir.passes.budget.frontier import Frontier, Move
from shardir.passes.budget.lives import Lives
from shardir.passes.cost import cluster_of, estimate
from shardir.passes.cost.programs import representatives
from shardir.passes.driver import run_passes
from shardir.passes.pipeline import Pipeline
from shardir.passes.tiling.loops import loops_of
from shardir.passes.tiling.regions import WideRegion
from shardir.passes.tiling.tile import regions_of, tile_regions
from shardir.passes.tiling.trimming import trim_sliced_rows
from shardir.passes.training.repeating import drop_values

ROUNDS = 5
"""The compiles after which a choice that fits is good enough, and after which the search tries all moves at once."""

CLOSE = 0.98
"""Without stages, a choice that uses this share of the limit is not worth another compile."""

HEADROOM = 1.005
"""A fitted program comes as close to the limit as it can, so leave room for what the cost model overlooks."""

Choice = tuple[int, ...]
"""For each stage, how many of its moves are made."""


class Outcome(NamedTuple):
    """What a choice compiles to."""

    choice: Choice
    seconds: float
    peaks: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return max(self.peaks)


class Fitter:
    """For a module that has been through `tile`, which stays as it is until `apply`."""

    def __init__(self, module: ModuleOp, pipeline: Pipeline) -> None:
        self.module, self.options = module, options_of(module)
        self.ranks = representatives(module)
        self._later_passes = passes_after_fitting(pipeline)
        self._outcomes: dict[tuple[Choice, int | None], Outcome] = {}

    @cached_property
    def plain(self) -> Outcome:
        """With no tiles and no recomputation but the user's."""
        return self._compiled((0,) * len(self.ranks), None)

    @cached_property
    def moves(self) -> list[list[Move]]:
        """For each stage. They speak of `_model`, a copy whose slices have moved out of the way of tiles."""
        step = steps_of(self._model)[0]
        ops = list(step.body.block.ops)
        free = set(ops).difference(*(region.cuts for region in self._regions))
        regions = {region: len(loops_of(region, ops, free)) > 1 for region in self._regions}
        lives = (
            Lives(step.body.block, coords, _in_flight(self.module, coords)) for coords in self.ranks
        )
        return [
            list(Frontier(each, regions, self.options.drops_tensors, cluster_of(self.module)))
            for each in lives
        ]

    @cached_property
    def _model(self) -> ModuleOp:
        return self._trimmed(self.module.clone())

    def _trimmed(self, module: ModuleOp) -> ModuleOp:
        if self.options.chooses_tiles:
            trim_sliced_rows(steps_of(module)[0])
        return module

    @cached_property
    def _regions(self) -> list[WideRegion]:
        return regions_of(steps_of(self._model)[0]) if self.options.chooses_tiles else []

    def predict(self, limit: float, known: Outcome | None = None) -> tuple[float, float]:
        """The seconds and the peak of the first choice that should fit, or else of the last, without a compile."""
        known = known or self.plain
        choice = self._guess(limit, known)
        peaks, added = list[float](), list[float]()
        for moves, old, new, peak in zip(
            self.moves, known.choice, choice, known.peaks, strict=True
        ):
            totals = list(accumulate(move.seconds for move in moves))
            peaks.append(peak + moves[new].peak - moves[old].peak)
            added.append(totals[new] - totals[old])
        return known.seconds + max(added) * mesh_of(self.module).size_for(AxisRole.MICROBATCH), max(
            peaks
        )

    def fit(self, limit: int) -> Outcome:
        """The fewest moves that fit, or else all. Prefetching is cut back only if the moves are not enough."""
        found = self._search(limit, None)
        return (
            found
            if found.bytes <= limit or not self.options.memory_limit
            else self._search(limit, limit)
        )

    def apply(self, choice: Choice, module: ModuleOp) -> dict[str, int]:
        """Makes the moves in the module or in a copy. Returns the number of tiles for each region, by its name."""
        if not any(choice):
            return {}
        made, step = self.made(choice), steps_of(self._trimmed(module))[0]
        values = dict(zip(_results_of(self._model), _results_of(module), strict=True))
        counts = {move.region: move.tiles for move in made if move.region}
        wide = {value for region in counts for value in region.wide}
        drop_values(
            step.body.block,
            [values[x.value] for move in made for x in move.dropped if x.value not in wide],
        )
        # Repeated ops may have joined a region, so it is found again.
        wanted = {values[region.first]: count for region, count in counts.items()}
        found = regions_of(step) if wanted else []
        chosen = {
            region: wanted[value] for region in found for value in region.wide if value in wanted
        }
        names = {region.name: count for region, count in chosen.items()}
        tile_regions(step, chosen)
        return names

    def made(self, choice: Choice) -> list[Move]:
        return [
            move
            for moves, count in zip(self.moves, choice, strict=True)
            for move in moves[: count + 1]
        ]

    def _search(self, limit: int, overlap_limit: int | None) -> Outcome:
        """Each stage keeps the most moves that were too few, and the fewest that were enough."""
        known = best = self._compiled(self.plain.choice, overlap_limit)
        if known.bytes <= limit:
            return known
        ends = [len(moves) - 1 for moves in self.moves]
        too_few, enough = [-1] * len(ends), [end + 1 for end in ends]
        for turn in range(ROUNDS + 1):
            for stage, (count, peak) in enumerate(zip(known.choice, known.peaks, strict=True)):
                if peak <= limit:
                    enough[stage] = min(enough[stage], count)
                else:
                    too_few[stage] = max(too_few[stage], count)
            guess = self._guess(limit, known) if turn < ROUNDS else ends
            bounds = zip(guess, too_few, enough, ends, strict=True)
            choice = tuple(min(max(count, low + 1), high, end) for count, low, high, end in bounds)
            if (choice, overlap_limit) in self._outcomes and turn < ROUNDS and best.bytes <= limit:
                break
            known = self._compiled(choice, overlap_limit)
            if best.bytes > limit or (known.bytes <= limit and known.seconds < best.seconds):
                best = known
            if CLOSE * limit <= best.bytes <= limit and len(ends) == 1:
                break
        return best

    def _guess(self, limit: float, known: Outcome) -> Choice:
        guess = []
        for moves, count, peak in zip(self.moves, known.choice, known.peaks, strict=True):
            room = limit - peak + moves[count].peak
            guess.append(
                next(
                    (index for index, move in enumerate(moves) if move.peak <= room), len(moves) - 1
                )
            )
        return tuple(guess)

    def _compiled(self, choice: Choice, overlap_limit: int | None) -> Outcome:
        if (choice, overlap_limit) not in self._outcomes:
            module = self.module.clone()
            self.apply(choice, module)
            set_options(module, replace(self.options, memory_limit=overlap_limit))
            run_passes(module, self._later_passes)
            cost = estimate(module)
            peaks = dict(zip(map(repr, cost.programs.ranks), map(sum, cost.peaks), strict=True))
            scale = (
                HEADROOM if any(choice) and overlap_limit is None else 1
            )  # `overlap` aims at the limit itself
            by_stage = tuple(
                int(scale * peaks.get(repr(coords), cost.peak_bytes)) for coords in self.ranks
            )
            self._outcomes[choice, overlap_limit] = Outcome(choice, cost.seconds, by_stage)
        return self._outcomes[choice, overlap_limit]


def passes_after_fitting(pipeline: Pipeline) -> Pipeline:
    """Returns the passes that take a candidate from `fit-memory` to where it can be costed."""
    return pipeline.after("fit-memory").before("verify-sharding")


def _results_of(module: ModuleOp) -> Sequence[SSAValue]:
    return [result for op in steps_of(module)[0].body.block.ops for result in op.results]


def _in_flight(module: ModuleOp, coords: Coords) -> int:
    """About how many microbatches a stage has begun and not finished. The compiles correct it."""
    mesh = mesh_of(module)
    microbatches, stages = mesh.size_for(AxisRole.MICROBATCH), mesh.size_for(AxisRole.PIPELINE)
    if options_of(module).schedule == "gpipe":
        return microbatches
    return min(
        microbatches, stages - sum(coords[axis.name] for axis in mesh.axes_for(AxisRole.PIPELINE))
    )
