"""Compiling one traced step for the meshes of some devices, the most promising first."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import mesh_of
from shardir.dialects.pending import pending_passes
from shardir.dialects.settings import options_of, update_options
from shardir.passes.cost import estimate, room_of
from shardir.passes.driver import run_passes
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE
from shardir.passes.pipeline import Pipeline
from shardir.passes.searching.copies import copy_for_trials
from shardir.passes.searching.decisions import Decision, decide
from shardir.passes.searching.effort import Effort, OutOfTime, Outrun
from shardir.passes.searching.questions import question_about
from shardir.session.meshes.candidates import (
    MAX_STAGES,
    batch_size,
    meshes_for,
    microbatches_on,
    move_to,
)
from shardir.session.meshes.ranking import Candidate, Ranking
from shardir.session.meshes.triage import OUT_OF_TIME, Triage, too_slow
from shardir.support.collector import no_collection
from shardir.support.errors import MemoryLimitError, ShardirError

logger = logging.getLogger("shardir")

_TIGHT = 0.9
"""A program that takes this share of a device's memory keeps the limit that it was planned for."""

_AFTER_FOLDING = PIPELINE.after("fold-stacks")

Exporter = Callable[[Mesh], ModuleOp]


class Scope(NamedTuple):
    """Which meshes a search considers."""

    max_pp: int = MAX_STAGES
    only_data_ranks: bool = False
    """Whether every rank must have rows of its own, which leaves `dp` and `ep`."""
    only_own_mesh: bool = False
    lists_slower: bool = False
    """Whether a small program is also compiled for the meshes that cannot be the fastest."""


@no_collection()
def rank_program(module: ModuleOp, scope: Scope, export: Exporter | None = None) -> Ranking:
    """Returns the meshes of its size on which an exported program fits, or raises if none does.

    `export` gives the program for each mesh, if one does not serve them all. `module` gets the
    first passes, which hold for any mesh, and which leave much less of it to digest and to copy.
    """
    _compiled(module, PIPELINE.before("imported"))
    question = question_about("choosing a mesh", module, PIPELINE, scope)
    if export:  # the digest does not cover those other programs
        question = question._replace(is_lasting=False)
    decision = decide(question, lambda effort: _MeshSearch(module, scope, export, effort).run())
    return Ranking.from_data(decision)


class _MeshSearch:
    """Fills a ranking, and compiles a mesh only if its bounds leave it a chance."""

    def __init__(
        self, module: ModuleOp, scope: Scope, export: Exporter | None, effort: Effort
    ) -> None:
        self._exported = copy_for_trials(module, PIPELINE)
        self._scope = scope
        self._export = export
        self._effort = effort
        self._room = room_of(module)
        self._folded = _compiled(self._exported.clone(), PIPELINE.through("fold-stacks"))
        self._prepared = _compiled(self._folded.clone(), _AFTER_FOLDING.before("plan"))
        self._triage = Triage(self._prepared, effort)
        self._lists_slower = scope.lists_slower and self._triage.is_small
        self._ranking = Ranking()

    def run(self) -> Decision:
        ranking = self._ranking
        meshes = sorted(self._meshes(), key=self._triage.promise)
        for number, mesh in enumerate(meshes, start=1):
            self._effort.begin(f"{mesh!r}, {number} of {len(meshes)}")
            if why := self._triage.why_not_compile(mesh) or self._try(mesh):
                ranking.refused[mesh] = why
            if ranking and not self._lists_slower:
                self._effort.best_seconds = min(each.seconds for each in ranking)
        if not ranking:
            reasons = "".join(f"\n  {mesh!r}: {why}" for mesh, why in ranking.refused.items())
            has_limit = options_of(self._exported).memory_limit
            raise (MemoryLimitError if has_limit else ShardirError)(
                f"no mesh of {mesh_of(self._exported).size} devices fits this model and a batch of "
                f"{batch_size(self._exported, dim=0)} rows{reasons}"
            )
        ranking.sort(key=lambda candidate: candidate.seconds)
        return ranking.as_data()

    def _meshes(self) -> list[Mesh]:
        own = mesh_of(self._exported)
        meshes = [] if self._scope.only_own_mesh else meshes_for(self._prepared, self._scope.max_pp)
        if self._scope.only_data_ranks:
            meshes = (mesh for mesh in meshes if mesh.size_for(AxisRole.DATA) == own.size)
        return list(meshes) or [own]

    def _try(self, mesh: Mesh) -> str | None:
        """Compiles for a mesh, and adds it to the ranking. Returns the reason if it cannot."""
        logger.info("compiling for %r", mesh)
        self._triage.compiles += 1
        start = time.monotonic()
        try:
            module = self._compiled_for(mesh)
            cost = estimate(module)
            peak_bytes = cost.peak_bytes  # this runs passes too
        except ShardirError as error:
            return error.message
        except OutOfTime:
            return OUT_OF_TIME
        except Outrun as outrun:
            return too_slow(outrun.seconds)
        if peak_bytes > self._room:
            return f"it needs {self._triage.against_limit(peak_bytes)}"
        added_seconds = (record_of(module).savings or {}).get("added_seconds", 0)
        self._triage.note_fit(mesh, cost.seconds - added_seconds, time.monotonic() - start)
        chosen = options_of(module)
        counts = chosen.zero or 0, chosen.fixed_microbatches or 1
        self._ranking.append(Candidate(mesh, cost.seconds, peak_bytes, *counts))
        self._ranking.options[mesh] = self._added_options(module, peak_bytes)
        return None

    def _compiled_for(self, mesh: Mesh) -> ModuleOp:
        passes = PIPELINE
        if self._export:
            module = copy_for_trials(self._export(mesh), PIPELINE)
        elif pending_passes(self._exported):  # added passes must see each mesh
            module = self._exported.clone()
        else:
            module = self._folded.clone()
            passes = _AFTER_FOLDING
        move_to(module, mesh)
        update_options(module, memory_limit=self._room, microbatches=microbatches_on(mesh, module))
        return _compiled(module, passes.before("verify-sharding"))

    def _added_options(self, compiled: ModuleOp, peak_bytes: int) -> dict[str, Any]:
        """Returns the options that the search has set. A limit is left out if it did nothing."""
        names = ["zero", "zero_group", "microbatches"]
        record = record_of(compiled)
        if record.savings or record.offloaded or peak_bytes > _TIGHT * self._room:
            names.append("memory_limit")
        before = options_of(self._exported).given()
        after = options_of(compiled).given()
        return {name: after[name] for name in names if after.get(name) != before.get(name)}


def _compiled(module: ModuleOp, passes: Pipeline) -> ModuleOp:
    run_passes(module, passes, pipeline=PIPELINE, known=PassManager.nameable())
    return module
