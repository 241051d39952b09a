"""A model's `generate`, with a compiled call for each token, and the same samples on all ranks."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from shardir.comm.world import World
from shardir.dialects.dist.mesh import Mesh
from shardir.session.autograd.outputs import gathered
from shardir.session.fallback.generators import rank_0s_generators
from shardir.session.local.generation import generate_own_rows
from shardir.session.nesting import Outer, calling_from, is_called_by_loop
from shardir.session.traces.forward_source import Arguments, arguments_of, call_with

Forward = Callable[..., Any]


class Generate:
    """Takes the place of `generate` in one module."""

    def __init__(
        self,
        module: Any,
        world: World | None,
        forward: Callable[[], Forward | None] | None = None,
        mesh_of_rows: Mesh | None = None,
    ) -> None:
        """`forward()` gives what to call for each token, or None once that is gone.

        By default it is the module's own `forward`, which is distributed, as a copy's will be.
        With `mesh_of_rows`, each rank passes the prompts of its `dp` coordinate.
        """
        self._module = module
        self._world = world
        self._forward = forward
        self._mesh_of_rows = mesh_of_rows
        self._each_token = _WholeOutputs(module, world)
        functools.update_wrapper(self, type(module).generate.__get__(module), updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        forward = self._forward() if self._forward else module.forward
        generate = functools.partial(type(module).generate, module)
        if self._world is None or forward is None:
            return generate(*args, **kwargs)
        before = vars(module).get("forward")
        if before is self._each_token:  # one `generate` has called another
            return generate(*args, **kwargs)
        self._each_token.forward = forward
        module.forward = self._each_token
        try:
            with (
                self._world.in_step("generate", numbered=True),
                rank_0s_generators(self._world, keep=False),
            ):
                arguments = arguments_of(args, kwargs)
                return self._sample(functools.partial(call_with, generate), arguments, self._world)
        finally:
            self._each_token.forward = None
            if before is None:
                del module.forward
            else:
                module.forward = before

    def _sample(
        self, generate: Callable[[Arguments], Any], arguments: Arguments, world: World
    ) -> Any:
        mesh = self._mesh_of_rows if is_called_by_loop() else None
        with calling_from(Outer.GENERATE):
            if mesh:
                return generate_own_rows(generate, arguments, world, mesh)
            return generate(arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Generate:
        world = None if self._forward else self._world
        return Generate(copy.deepcopy(self._module, memo), world, mesh_of_rows=self._mesh_of_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._module).generate, self._module)


def generators_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the innermost modules that have a `generate`. A wrapper, as in PEFT, calls those."""
    found = [module for module in model.modules() if hasattr(type(module), "generate")]

    def is_wrapper(module: torch.nn.Module) -> bool:
        return any(inner is not module and inner in found for inner in module.modules())

    return [module for module in found if not is_wrapper(module)]


class _WholeOutputs:
    """Is a module's `forward` during `generate`, and gathers the outputs into ordinary tensors.

    Sampling takes many small ops on the last position's logits, which are quicker on those. One of
    these serves all of a module's calls to `generate`, so that guards find the module unchanged.
    """

    def __init__(self, module: Any, world: World | None) -> None:
        self._world = world
        self.forward: Forward | None = None
        functools.update_wrapper(self, type(module).forward.__get__(module), updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self.forward and self._world
        outputs = self.forward(*args, **kwargs)
        with self._world.unchecked():  # the call has just compared its trace, and so its outputs
            return gathered(outputs)
