"""shardir compiles one-device PyTorch training into distributed training with the same result."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardir.support.errors import ShardirError, ShardirWarning

if TYPE_CHECKING:
    from shardir import collectives, ir
    from shardir.api.distribute import distribute, load, report_of, save
    from shardir.api.export import export
    from shardir.api.layouts import constrain, manual
    from shardir.api.lazy import lazy_init
    from shardir.api.parallelize import parallelize
    from shardir.api.ranking import rank_meshes
    from shardir.api.step import Step
    from shardir.api.trainer import distribute_trainer
    from shardir.api.workers import start
    from shardir.dialects.dist.mesh import Mesh
    from shardir.frontend.custom_rules import sharding_rule
    from shardir.ir.program import Program
    from shardir.passes.cost import Cluster
    from shardir.passes.manager import PassManager
    from shardir.testing.check import check
    from shardir.testing.oracle import check_rule

__all__ = [
    "Cluster",
    "Mesh",
    "PassManager",
    "Program",
    "ShardirError",
    "ShardirWarning",
    "Step",
    "check",
    "check_rule",
    "collectives",
    "constrain",
    "distribute",
    "distribute_trainer",
    "export",
    "ir",
    "lazy_init",
    "load",
    "manual",
    "parallelize",
    "rank_meshes",
    "report_of",
    "save",
    "sharding_rule",
    "start",
]

# Names load on first use, since shardir-opt must start without torch.
_HOMES = {
    "Cluster": "passes.cost",
    "Mesh": "dialects.dist.mesh",
    "PassManager": "passes.manager",
    "Program": "ir.program",
    "Step": "api.step",
    "check": "testing.check",
    "check_rule": "testing.oracle",
    "constrain": "api.layouts",
    "manual": "api.layouts",
    "distribute": "api.distribute",
    "distribute_trainer": "api.trainer",
    "load": "api.distribute",
    "report_of": "api.distribute",
    "save": "api.distribute",
    "export": "api.export",
    "lazy_init": "api.lazy",
    "parallelize": "api.parallelize",
    "rank_meshes": "api.ranking",
    "sharding_rule": "frontend.custom_rules",
    "start": "api.workers",
}


def __getattr__(name: str) -> object:
    if name in ("collectives", "ir"):
        return import_module(f"shardir.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardir' has no attribute {name!r}")
    return getattr(import_module(f"shardir.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
