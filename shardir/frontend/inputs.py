"""The layouts of a step's inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from xdsl.ir import Attribute

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.notation import parse_open_layout
from shardir.dialects.dist.types import tensor_type
from shardir.dialects.sizes import Symbol
from shardir.frontend.importer.core import dtype_name
from shardir.frontend.tracing.model_tensors import LIVE_REF
from shardir.frontend.tracing.variables import Variables, as_multiple
from shardir.interop import trees
from shardir.support.errors import ShardirError, did_you_mean

Path = tuple[str | int, ...]


def input_types(
    batch: Any,
    mesh: Mesh,
    inputs: Mapping[Any, str] | None,
    variables: Variables | None = None,
    *,
    keeps_groups: bool = False,
) -> list[Attribute]:
    """Returns the type of each tensor in the batch, with its layout.

    `inputs` is the user's option. It has layouts by key, by position, or by a tuple of those. With
    `keeps_groups`, `4 * B` rows are split between groups of four, as an encoder that merges its
    patches needs them.
    """
    is_tensor_or_container = isinstance(batch, torch.Tensor | tuple | list | Mapping)
    if not is_tensor_or_container and not trees.is_dataclass_instance(batch):
        raise ShardirError(
            f"a batch is a tensor, a tuple, a dict or a dataclass, not a {type(batch).__name__}"
        )
    if not isinstance(inputs, Mapping | None):
        raise ShardirError(
            f"inputs must be a dict of layouts, such as {{0: '[_, tp]'}}, not {inputs!r}"
        )
    tensors, tree = trees.flatten(batch)
    given = {
        path: (key, text)
        for key, text in (inputs or {}).items()
        for path in paths_named_by("inputs", key, tree)
    }
    types = []
    for index, (path, tensor) in enumerate(zip(trees.paths(tree), tensors, strict=True)):
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ShardirError(f"input {_format(path)} is not a dense tensor")
        shape = variables.shapes(batch)[index] if variables else tuple(tensor.shape)
        if path in given:
            layout = _parse(*given[path], mesh, shape)
        else:
            layout = _as_it_lies(tensor, mesh, shape)
            layout = _between_groups(layout) if keeps_groups else layout
        types.append(tensor_type(shape, dtype_name(tensor.dtype), layout))
    return types


def _as_it_lies(tensor: torch.Tensor, mesh: Mesh, shape: Shape) -> Layout:
    """Returns the layout of an input that the user has given none.

    A live tensor, such as a KV cache's from the last call, stays split as it is if that suits any
    size. Any other tensor gets the default.
    """
    ref = vars(tensor).get(LIVE_REF)
    layout = ref.storage.best.layout if ref and not ref.views else None
    if layout is None or layout.mesh != mesh or not layout.split_axes:
        return default_layout(mesh, shape)
    if any(len(dim) > 1 for dim in layout.dims):  # a dim of several factors suits only one size
        return default_layout(mesh, shape)
    axes = [algebra.axes_of(dim) for dim in layout.dims]
    return Layout.of(mesh, ((Factor(size, own),) for size, own in zip(shape, axes, strict=True)))


def _between_groups(layout: Layout) -> Layout:
    """Returns a layout whose dim 0, if it is a multiple of a symbol, is split as that symbol is."""
    count, group = as_multiple(layout.shape[0]) if layout.shape else (None, 1)
    if not isinstance(count, Symbol) or group == 1:
        return layout
    return layout.with_dim(0, (Factor(count, algebra.axes_of(layout.dims[0])), Factor(group)))


def default_type(mesh: Mesh, shape: Shape, dtype: torch.dtype) -> Attribute:
    return tensor_type(shape, dtype_name(dtype), default_layout(mesh, shape))


def default_layout(mesh: Mesh, shape: Shape) -> Layout:
    """Returns a layout with dim 0 split over the data axes, and dim 1 over the context axes."""
    axes = {0: mesh.axes_for(AxisRole.DATA), 1: mesh.axes_for(AxisRole.CONTEXT)}
    return Layout.of(mesh, ((Factor(size, axes.get(dim, ())),) for dim, size in enumerate(shape)))


def paths_named_by(option: str, key: object, tree: trees.Tree) -> list[Path]:
    """Returns the paths of the batch's tensors that a key of an option stands for.

    An integer may be a position in a dict. A batch that is one tensor has it at position 0.
    """
    paths = trees.paths(tree)
    prefix = key if isinstance(key, tuple) else (key,)
    keys = tree.get("keys", ())
    if isinstance(key, int) and key not in keys and 0 <= key < len(keys):
        prefix = (keys[key],)
    found = [path for path in paths if (path or (0,))[: len(prefix)] == prefix]
    if not found:
        listed = ", ".join(map(_format, paths))
        close = did_you_mean(str(key), (str(path[0]) for path in paths if path))
        raise ShardirError(
            f"{option} key {key!r} is no tensor of the batch, which has {listed}{close}"
        )
    return found


def _parse(key: object, text: object, mesh: Mesh, shape: Shape) -> Layout:
    try:
        if not isinstance(text, str):
            raise ShardirError(f"expected a layout such as '[dp, _]', not {text!r}")
        if (layout := parse_open_layout(text, mesh, shape)).base.partial:
            raise ShardirError("an input cannot be partial")
    except ShardirError as error:
        raise ShardirError(f"inputs key {key!r}: {error}") from None
    return layout.nearest(default_layout(mesh, shape))


def _format(path: Path) -> str:
    """Returns a path as the user would write it as a key."""
    return repr(path[0] if len(path) == 1 else path or 0)
