"""Makes each gradient in a manual region differ between ranks just as its value does.

In `x @ w`, where each rank has its own `x` and all share `w`, each rank gets a term of the gradient
of `w`. Those terms must be summed before they meet any other gradient of `w`.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardir.dialects.dist.mesh import Axis
from shardir.frontend.tracing.gradients import nodes_since
from shardir.frontend.tracing.manual.collectives import all_reduce
from shardir.frontend.tracing.manual.markers import as_own, manual_axes
from shardir.frontend.tracing.sources import error_here
from shardir.interop.private.tracing import newest_autograd_node

_Axes = frozenset[Axis]


class RegionGradients:
    """Follows the autograd graph that one run of a region makes, and then hooks its edges."""

    def __init__(self) -> None:
        self._start = newest_autograd_node()
        self._axes: dict[tuple[Node | None, int], _Axes] = {}
        """For each edge of the graph, the manual axes of the value whose gradient it carries."""

    def note(self, operand: Tensor) -> None:
        """Notes a tensor that an op of the region is about to read."""
        if operand.grad_fn is not None:
            self._axes.setdefault((operand.grad_fn, operand.output_nr), manual_axes(operand))

    def hook(self, outputs: Iterable[Tensor]) -> None:
        """Has every node of the region correct the gradients that it gives."""
        roots = [*(output.grad_fn for output in outputs), *(node for node, _ in self._axes)]
        nodes = nodes_since(self._start, roots)
        for node in nodes:
            if node.name() == "CheckpointFunctionBackward":
                raise error_here("in a manual region, checkpoint needs use_reentrant=False")
            wanted = [
                self._axes.get(edge, None if edge[0] in nodes else frozenset[Axis]())
                for edge in node.next_functions
            ]
            node.register_hook(partial(_corrected, wanted))


def _corrected(
    wanted: Sequence[_Axes | None], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise error_here("a manual region has no second derivative; leave out create_graph")
    return tuple(
        gradient if gradient is None or axes is None else _along(axes, gradient)
        for gradient, axes in zip(gradients, wanted, strict=True)
    )


def _along(axes: _Axes, gradient: Tensor) -> Tensor:
    """Returns the gradient of a value that differs along `axes`, given each rank's term of it."""
    own = manual_axes(gradient)
    for axis in sorted(own - axes):
        gradient = all_reduce(gradient, axis, "sum")
    for axis in sorted(axes - own):
        gradient = as_own(gradient, axis)
    return gradient
