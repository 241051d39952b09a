"""The pipeline: one flat list, shared by the API and the command line."""

from dataclasses import asdict, dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.module import set_setting, setting
from shardir.dialects.settings import check_setting
from shardir.dialects.verifier import PLACED, verify_state
from shardir.errors import ShardirError
from shardir.passes.canonicalize import Canonicalize
from shardir.passes.cost import Cluster
from shardir.passes.dead_code import DeadCode
from shardir.passes.localizing.localize import Localize
from shardir.passes.overlapping.overlap import Overlap
from shardir.passes.pipelining.pipeline import Pipeline
from shardir.passes.pipelining.stages import Stages
from shardir.passes.planning.plan import Plan
from shardir.passes.resharding.lower_reshard import LowerReshard
from shardir.passes.resharding.startup_reshard import StartupReshard
from shardir.passes.sharding.insert_reshards import InsertReshards
from shardir.passes.sharding.propagate import Propagate
from shardir.passes.training.master_weights import MasterWeights
from shardir.passes.training.recompute import Recompute
from shardir.passes.verify_sharding import VerifySharding

PIPELINE: tuple[type[ModulePass], ...] = (
    Canonicalize,
    Plan,
    Propagate,
    MasterWeights,  # after propagate, so that ZeRO's split cannot leak into activations
    Stages,  # after master-weights, so that masters go to their parameter's stage
    Recompute,  # before insert-reshards, so that the repeated ops gather their weights again
    InsertReshards,
    Pipeline,  # needs the reshards between stages, to cut there
    StartupReshard,  # once no pass changes a state's layout any more
    LowerReshard,
    Overlap,
    VerifySharding,
)


@dataclass(frozen=True)
class AutoParallel(ModulePass):
    """Runs every pass but `localize`, which gives one program for all ranks.

    Needs a program with a mesh. Its options are `parallelize`'s keywords: it writes them into the module as
    settings, where the other passes read them. A pass that finds its work done leaves the program alone, so this
    also finishes a program that is partly compiled.
    """

    name = "auto-parallel"

    plan: str | None = None
    sequence_parallel: bool | None = None
    zero: int | None = None
    master_grad: bool | None = None
    microbatches: int | None = None
    stages: tuple[str, ...] | None = None
    schedule: str | None = None
    recompute: tuple[str, ...] | None = None
    memory_limit: int | None = None
    cluster: str | None = None

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            check_setting(name, value)

    def configure(self, module: ModuleOp) -> None:
        for name, value in self._settings().items():
            if setting(module, PLACED) and name != "cluster" and value != setting(module, name, type(value)()):
                raise ShardirError(f"the program is compiled already, so {name} cannot change; use the exported one")
            set_setting(module, name, value)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.configure(op)
        for step in PIPELINE:
            step().apply(ctx, op)
            verify_state(op)

    def _settings(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return given | ({} if self.cluster is None else {"cluster": Cluster.of(self.cluster).as_setting})


PASSES: dict[str, type[ModulePass]] = {pass_.name: pass_ for pass_ in (AutoParallel, *PIPELINE, Localize, DeadCode)}
"""The built-in passes, by name."""
