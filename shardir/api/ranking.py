"""Which mesh to ask for, given only a number of devices."""

from typing import Any

import torch
from torch.export import ExportedProgram

from shardir.frontend.export import first_step_exporter
from shardir.frontend.exported import as_module
from shardir.frontend.options import takes_options
from shardir.frontend.tracing.trace import Loss
from shardir.options.definitions import Options
from shardir.session.meshes.candidates import MAX_STAGES, data_parallel, refuse_options_of_one_mesh
from shardir.session.meshes.ranking import Ranking
from shardir.session.meshes.search import Scope, rank_program
from shardir.support.errors import ShardirError


@takes_options
def rank_meshes(
    model: torch.nn.Module | ExportedProgram,
    batch: Any,
    devices: int,
    *,
    max_pp: int = MAX_STAGES,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    **options: Any,
) -> Ranking:
    """Compiles the step for each (dp, tp, pp) of `devices`, and orders those that fit by time.

    The keywords are `export`'s, and `batch` is the global one. The model is traced once, and needs
    no weights: build it under `lazy_init`. With stages, `microbatches` defaults to four for each,
    as far as the rows allow. For a mixture of experts, `ep` is also tried: as large as fits a node,
    and as large as the experts allow. `cp` takes the devices that remain once `dp` has used up the
    rows. A large model is not compiled for the meshes that cannot be the fastest.
    """
    model = as_module(model)
    for name, count in {"devices": devices, "max_pp": max_pp}.items():
        if type(count) is not int or count < 1:
            raise ShardirError(f"{name} must be a positive integer, not {count!r}")
    checked = Options(**options)
    refuse_options_of_one_mesh(checked, " to rank meshes")
    mesh = data_parallel(devices)
    program, export = first_step_exporter(model, batch, mesh, optimizer, loss, checked)
    scope = Scope(max_pp, lists_slower=True)
    return rank_program(program.module, scope, export and (lambda other: export(other).module))
