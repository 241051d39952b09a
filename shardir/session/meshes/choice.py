"""The mesh of a session whose caller has left it out."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.comm.world import World
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.settings import options_of, update_options
from shardir.options.definitions import Options
from shardir.session.compiler import as_rank_0_decides, take_one_program
from shardir.session.meshes.candidates import move_to
from shardir.session.meshes.hardware import cluster_at_hand
from shardir.session.meshes.search import Exporter, Scope, rank_program

logger = logging.getLogger("shardir")


class MeshChoice(NamedTuple):
    """The best mesh, with the options that the program needs there."""

    mesh: Mesh
    options: Mapping[str, Any]

    def apply(self, module: ModuleOp) -> None:
        """Moves the program that was ranked to the mesh."""
        move_to(module, self.mesh)
        update_options(module, **self.options)


@dataclass(frozen=True)
class OpenMesh:
    """A mesh that is still to be chosen, which takes a program."""

    world: World
    scope: Scope
    hardware: Mapping[str, Any]
    """The option `cluster` for the devices at hand, or nothing if the user has given one."""

    @staticmethod
    def on(world: World, scope: Scope, options: Options) -> "OpenMesh":
        """Returns the open mesh of a world. Collective."""
        return OpenMesh(
            world, scope, {} if options.cluster else {"cluster": cluster_at_hand(world)}
        )

    def with_hardware(self, options: Options) -> Options:
        return replace(options, **self.hardware)

    def choose(self, module: ModuleOp, export: Exporter | None = None) -> MeshChoice:
        """Returns the fastest mesh that fits a program, and logs it. Collective."""
        take_one_program(module, self.world)
        ranking = as_rank_0_decides(self.world, lambda: rank_program(module, self.scope, export))
        mesh = ranking[0].mesh
        options = ranking.options[mesh]
        self.announce(mesh, options)
        if options_of(module).memory_limit or "memory_limit" in options:
            # The compile then asks the planner what the search has asked, and gets its decisions.
            is_automatic = options_of(module).microbatches is not None
            planned = ("zero", "zero_group", *(["microbatches"] if is_automatic else []))
            options = {name: value for name, value in options.items() if name not in planned}
        return MeshChoice(mesh, options)

    def announce(self, mesh: Mesh, options: Mapping[str, Any], when: str = "") -> None:
        """Logs the arguments that give this choice without a search."""
        if 0 in self.world.ranks:
            keywords = (
                f", {name}={value!r}" for name, value in {**options, **self.hardware}.items()
            )
            logger.warning("shardir: %schose mesh=shardir.%r%s", when, mesh, "".join(keywords))
