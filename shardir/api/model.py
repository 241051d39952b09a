"""The model behind a step: emptied of its weights, and kept to be traced again."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import states_of
from shardir.integrations import weight_format
from shardir.options import Options
from shardir.program import Program
from shardir.runtime.progress import Progress
from shardir.runtime.state.weight_source import has_data


class SourceModel:
    def __init__(
        self,
        export: Callable[..., Program],
        model: torch.nn.Module,
        options: Options,
        optimizer: torch.optim.Optimizer | None,
        loss: Callable[[Any, Any], torch.Tensor] | None,
    ) -> None:
        self._export, self._model, self._options = export, model, options
        self._optimizer, self._loss = optimizer, loss
        self._modes = {module: module.training for module in model.modules()}
        self._trained = {parameter: parameter.requires_grad for parameter in model.parameters()}
        self.buffers = frozenset(name for name, _ in model.named_buffers())
        self.weight_format = weight_format(model)

    def export(self, batch: Any, mesh: Mesh, evaluate: bool = False, fn: Callable[..., Any] | None = None) -> ModuleOp:
        with self._as_it_was(), Progress("tracing the model"):
            if evaluate:
                options = self._options.for_evaluation()
                return self._export(self._model, batch, mesh, options, None, fn, eval_mode=True).module
            return self._export(self._model, batch, mesh, self._options, self._optimizer, self._loss).module

    @contextmanager
    def _as_it_was(self) -> Generator[None]:
        """Every program of a step traces the model as `parallelize` found it, whatever has been switched since."""
        modes = {module: module.training for module in self._modes}
        trained = {parameter: parameter.requires_grad for parameter in self._trained}
        _switch(self._modes, self._trained)
        try:
            yield
        finally:
            _switch(modes, trained)


def weights_of(model: torch.nn.Module, module: ModuleOp) -> dict[str, torch.Tensor]:
    """The model's own tensors for a program's parameters and buffers. `state_dict` would give copies, after hooks."""
    states = [state for state in states_of(module).values() if state.role in ("parameter", "buffer")]
    names = {name for state in states for name in (state.symbol, *state.aliases)}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named if name in names}


def release(tensors: Iterable[torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
    """Moves tensors to the meta device. They stay the same objects, for whoever else refers to them."""
    for tensor in tensors:
        if has_data(tensor):
            tensor.grad = None
            empty = torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)
            # torch.utils.swap_tensors refuses a tensor that a weak reference or an old autograd graph points to.
            torch._C._swap_tensor_impl(tensor, empty)  # pyright: ignore[reportAttributeAccessIssue]
    if optimizer is not None:
        optimizer.state.clear()


def _switch(modes: Mapping[torch.nn.Module, bool], trained: Mapping[torch.nn.Parameter, bool]) -> None:
    for module, training in modes.items():
        module.training = training
    for parameter, wanted in trained.items():
        parameter.requires_grad = wanted
