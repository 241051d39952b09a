"""The dialects and passes for `xdsl-opt`, which finds them by the `xdsl.universe` entry point."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.universe import Universe

from shardir.dialects.context import DIALECTS
from shardir.passes.driver import context_for, prepare_for
from shardir.passes.order import PIPELINE
from shardir.passes.registry import PASSES


def _prefixed(pass_: type[ModulePass]) -> type[ModulePass]:
    """Returns the pass under the name `shardir-NAME`, since plugins share xDSL's own namespace."""

    def apply(self: ModulePass, _: Context, op: ModuleOp) -> None:
        prepare_for(pass_.name, op)
        pass_.apply(self, context_for(PIPELINE), op)  # xdsl-opt's own context has no pipeline

    return type(pass_.__name__, (pass_,), {"name": f"shardir-{pass_.name}", "apply": apply})


UNIVERSE = Universe(
    all_dialects={dialect.name: lambda dialect=dialect: dialect for dialect in DIALECTS},
    all_passes={pass_.name: lambda pass_=pass_: pass_ for pass_ in map(_prefixed, PASSES.values())},
)
