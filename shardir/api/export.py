"""From a model to a program that can be saved, read and rewritten."""

from typing import Any

import torch
from torch.export import ExportedProgram

from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.export import export_step
from shardir.frontend.exported import as_module
from shardir.frontend.options import takes_options
from shardir.frontend.tracing.trace import Loss
from shardir.ir.program import Program
from shardir.options.definitions import Options


@takes_options
def export(
    model: torch.nn.Module | ExportedProgram,
    batch: Any,
    mesh: Mesh,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    **options: Any,
) -> Program:
    """Traces one step of `model`, in its present mode, as a one-device program for the passes.

    It needs no process group and no data, and changes nothing in the model. `optimizer` and `loss`
    are as in `parallelize`. Of `passes`, those at "imported" run now, and the program keeps the
    others for when it is compiled.
    """
    model = as_module(model)
    return export_step(model, batch, mesh, optimizer, loss, Options(**options))
