"""The result of a search for a mesh, as users get it and as plain data."""

from typing import Any, NamedTuple, Self

from shardir.dialects.dist.mesh import Mesh
from shardir.passes.searching.decisions import Decision
from shardir.report.formatting import Table, format_bytes, format_seconds
from shardir.report.text import render_table


class Candidate(NamedTuple):
    """A mesh with its predicted costs, and the options that the memory limit has chosen for it."""

    mesh: Mesh
    seconds: float
    peak_bytes: int
    zero: int
    microbatches: int


class Ranking(list[Candidate]):
    """The meshes that fit, the fastest first. It prints as a table."""

    def __init__(self) -> None:
        super().__init__()
        self.refused: dict[Mesh, str] = {}
        """The other meshes, each with the reason."""
        self.options: dict[Mesh, dict[str, Any]] = {}
        """For each mesh that fits, the keywords to add to the ranked ones to get its program."""

    def as_data(self) -> Decision:
        ranked = [(dict(each.mesh.axes), self.options[each.mesh], *each[1:]) for each in self]
        refused = [(dict(mesh.axes), why) for mesh, why in self.refused.items()]
        return {"ranked": ranked, "refused": refused}

    @classmethod
    def from_data(cls, data: Decision) -> Self:
        ranking = cls()
        for sizes, options, *figures in data["ranked"]:
            ranking.append(Candidate(Mesh(**sizes), *figures))
            ranking.options[Mesh(**sizes)] = options
        ranking.refused = {Mesh(**sizes): why for sizes, why in data["refused"]}
        return ranking

    def __repr__(self) -> str:
        names = ("dp", "ep", "cp", "tp", "pp")
        axes = [name for name in names if any(each.mesh.has(name) for each in self)]
        header = (*axes, "zero", "microbatches", "time a step", "peak memory")
        rows = [_row(candidate, axes) for candidate in self]
        lines = render_table(Table("", header, rows, frozenset(header)))
        refusals = [f"  not {mesh!r}: {why}" for mesh, why in self.refused.items()]
        return "\n".join([*lines, *refusals])


def _row(candidate: Candidate, axes: list[str]) -> tuple[str, ...]:
    counts = (*map(candidate.mesh.size_of, axes), candidate.zero, candidate.microbatches)
    return *map(str, counts), format_seconds(candidate.seconds), format_bytes(candidate.peak_bytes)
