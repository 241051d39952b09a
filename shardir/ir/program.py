"""A program: the IR of a whole step, which needs no torch to read, rewrite or print."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import mesh_of
from shardir.dialects.text.parser import parse_module
from shardir.dialects.text.printer import print_module
from shardir.passes.cost import Cluster, estimate
from shardir.passes.finishing import is_lowered
from shardir.passes.manager import PassManager
from shardir.passes.planning.given import plan_of
from shardir.report import Report


class Program:
    """An xDSL module in the `dist`, `aten` and `optim` dialects. `str(program)` is its text."""

    def __init__(self, module: ModuleOp) -> None:
        self.module = module

    @classmethod
    def parse(cls, text: str | bytes, name: str = "<input>") -> Program:
        """Reads and verifies a program. Errors give their position under `name`."""
        return cls(parse_module(text, name))

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.module)

    @property
    def plan(self) -> dict[str, str]:
        """The layout of each parameter, and of each argument of @main.

        It can be saved as JSON and passed back.
        """
        return plan_of(self._compiled())

    def report(self, cluster: Cluster | str | None = None) -> Report:
        """Returns the layouts, collectives, memory and time.

        They are predicted for `cluster`, by default the one that the program was planned for.
        """
        module = self._compiled()
        hardware = None if cluster is None else Cluster.of(cluster)
        return Report.of(estimate(module, hardware))

    def _compiled(self) -> ModuleOp:
        """Returns the module after all passes. If some are still to run, they run on a copy."""
        if is_lowered(self.module):
            return self.module
        return PassManager("auto-parallel").run(self.module.clone())

    def clone(self) -> Program:
        """Returns a copy that passes can rewrite while this one stays as it is."""
        return Program(self.module.clone())

    def __str__(self) -> str:
        return print_module(self.module)

    def __reduce__(self) -> tuple[object, ...]:
        return Program.parse, (str(self),)
