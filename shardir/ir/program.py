"""A program: the IR of a whole step, which needs no torch to read, rewrite or print."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.blocks.repetition import state_counts
from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import mesh_of
from shardir.dialects.pending import pending_passes
from shardir.dialects.text.parser import decode, parse_module
from shardir.dialects.text.printer import print_module
from shardir.ir.reading import BYTECODE, declare_mesh, is_torch_dialect, read_torch_dialect
from shardir.passes.cost import Cluster, estimate
from shardir.passes.finishing import is_lowered
from shardir.passes.manager import PassManager
from shardir.passes.planning.given import apply_plan, plan_of
from shardir.report import Report
from shardir.support.errors import ShardirError

if TYPE_CHECKING:
    import torch


class Program:
    """An xDSL module in the `dist`, `aten` and `optim` dialects. `str(program)` is its text."""

    def __init__(self, module: ModuleOp) -> None:
        self.module = module

    @classmethod
    def parse(
        cls,
        text: str | bytes,
        name: str = "<input>",
        *,
        mesh: Mesh | None = None,
        plan: Mapping[str, str] | None = None,
    ) -> Program:
        """Reads and verifies a program, in shardir's dialects or in torch-mlir's `torch` dialect.

        Errors give their position under `name`. `mesh` is for a program that has none, and `plan`
        gives layouts by name. Without a mesh, a file from torch-mlir is for one device.
        """
        if not isinstance(mesh, Mesh | None) or not isinstance(plan, Mapping | None):
            raise ShardirError("expected Program.parse(text, mesh=shardir.Mesh(...), plan={...})")
        if isinstance(text, bytes) and text.startswith(BYTECODE):
            module = read_torch_dialect(text, name, mesh or Mesh(dp=1))
        elif is_torch_dialect(text := decode(text, name)):
            module = read_torch_dialect(text.encode(), name, mesh or Mesh(dp=1))
        else:
            module = parse_module(text, name)
        if mesh is not None:
            declare_mesh(module, mesh, "mesh=")
        if plan is not None:
            apply_plan(module, plan)
        return cls(module)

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

    def graph(
        self,
        rank: int | None = None,
        *,
        groups: Mapping[str, torch.distributed.ProcessGroup | str] | None = None,
        device: torch.device | str = "cpu",
    ) -> torch.fx.GraphModule:
        """Returns one rank's step as a pure function of ATen ops and functional collectives.

        The rank is 0 by default, or that of a localized program. The graph takes the rank's shards
        of the arguments, the hyperparameters as float64 tensors, and the states in
        `graph.meta["states"]`. It returns its shards of the results, and then the new values of
        the states in `graph.meta["updated"]`. Symbolic sizes are fixed at their examples.

        `groups` has a process group, or the name of one, for axes such as "tp" or "dp*cp". The
        group of all ranks needs none. `device` is where the graph makes new tensors.
        """
        # By name, since this layer imports neither torch nor the layers above it.
        standalone = import_module("shardir.backend.standalone.graph")
        module = self._compiled()
        rank = (record_of(module).rank or 0) if rank is None else rank
        return standalone.standalone_graph(module, rank, groups or {}, device)

    def to_torch(self, rank: int | None = None) -> str:
        """Returns `graph(rank)` as text in torch-mlir's `torch` dialect."""
        writer = import_module("shardir.frontend.torch_dialect.writer")
        return writer.write_torch_mlir(self.graph(rank))

    def _compiled(self) -> ModuleOp:
        """Returns the module after all passes. If some are still to run, they run on a copy."""
        if not is_lowered(self.module) or pending_passes(self.module):
            return PassManager("auto-parallel").run(self.module.clone())
        if any(count > 1 for count in state_counts(self.module).values()):
            return PassManager("declare-twins").run(self.module.clone())
        return self.module

    def clone(self) -> Program:
        """Returns a copy that passes can rewrite while this one stays as it is."""
        return Program(self.module.clone())

    def __str__(self) -> str:
        return print_module(self.module)

    def __reduce__(self) -> tuple[object, ...]:
        return Program.parse, (str(self),)
