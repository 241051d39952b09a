"""Lists a model's parameters and buffers, and refuses those that cannot be sharded."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, NamedTuple

import torch

from shardir.interop.private import subclasses
from shardir.interop.private import tracing as internals
from shardir.interop.quantized import Part, parts_of
from shardir.support.errors import ShardirError

LIVE_REF = "_shardir_ref"
"""The attribute in which a live tensor keeps what it refers to."""

_Role = Literal["parameter", "buffer", "constant"]


@dataclass(eq=False)
class ModelTensor:
    """One parameter or buffer, with every name that the model has for it.

    A quantized weight is several: its packed data, and its scales.
    """

    name: str
    role: _Role
    """A constant is a buffer that `state_dict` leaves out."""
    tensor: torch.Tensor
    aliases: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """Each dict and key under which a module reads it."""
    part: Part | None = None
    """Which part of a quantized weight it is, if any."""
    weight: torch.Tensor | None = None
    """That weight."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its state. The model sees a part of a quantized weight as a view of that."""
        return self.part.shape if self.part else tuple(self.tensor.shape)

    @property
    def in_shape(self) -> torch.Tensor:
        """The tensor, in the shape of its state."""
        is_same = self.shape == self.tensor.shape
        return self.tensor if is_same else self.tensor.detach().view(self.shape)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def dtype(self, precision: torch.dtype | None) -> torch.dtype:
        """Returns the dtype that the model computes with. Only parameters take `precision`."""
        rounded = self.role == "parameter" and self.tensor.is_floating_point() and not self.part
        return precision if precision and rounded else self.tensor.dtype

    def dress(self, proxy: torch.Tensor) -> None:
        """Gives the tensor's proxy the attributes and the subclass that the model may look for."""
        proxy.__class__ = subclasses.deriving_from(type(proxy), type(self.tensor))
        vars(proxy).update(attributes_of(self.tensor))

    def take_attributes(self, proxy: torch.Tensor) -> None:
        """Sets the attributes that the model's code has set on the proxy."""
        own = vars(self.tensor)
        for name, value in attributes_of(proxy).items():
            if name not in own or own[name] is not value:
                own[name] = value


class Extent(NamedTuple):
    """The bytes of its storage from a tensor's first element to its last."""

    start: int
    end: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Extent":
        start = int(tensor.storage_offset()) * tensor.itemsize
        if not tensor.numel():
            return Extent(start, start)
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * step for size, step in dims)
        return Extent(start, start + (last + 1) * tensor.itemsize)

    def overlaps(self, other: "Extent") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)

    def contains(self, other: "Extent") -> bool:
        return self.start <= other.start and other.end <= self.end


def tensors_in(model: torch.nn.Module) -> list[ModelTensor]:
    """Returns a model's tensors in the order of `state_dict()`, with its constants among them."""
    states: dict[int, ModelTensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.jit.ScriptModule):
            raise ShardirError(
                f"{path or 'the model'} is TorchScript; give shardir the Python module that it "
                "came from"
            )
        for found in _tensors_of(module, path):
            state = states.setdefault(id(found.tensor), found)
            if state is not found:
                _add_name(state, found)
    _refuse_shared_memory(list(states.values()))
    return list(states.values())


def tensors_in_part(module: torch.nn.Module, root: torch.nn.Module) -> list[ModelTensor]:
    """Returns a submodule's tensors, under the names that they have in `root`."""
    named = {id(state.tensor): state for state in tensors_in(root)}
    own = tensors_in(module)
    if any(id(state.tensor) not in named for state in own):
        raise ShardirError(f"this {type(module).__name__} is no longer a part of the model")
    return [replace(named[id(state.tensor)], places=state.places) for state in own]


def _tensors_of(module: torch.nn.Module, path: str) -> Iterator[ModelTensor]:
    """Yields the tensors that a module itself has, with each quantized one taken apart."""
    for table, key, role in _places_in(module):
        if (tensor := table[key]) is None:
            continue
        name = f"{path}.{key}" if path else key
        parts = parts_of(module, table, key, name)
        if not parts:
            yield ModelTensor(name, role, _checked(tensor, name), places=[(table, key)])
        for part in parts:
            own_role = "buffer" if role == "parameter" and not part.is_large else role
            place = part.table, part.key
            inner = part.table[part.key]
            yield ModelTensor(name + part.suffix, own_role, inner, [], [place], part, tensor)


def _add_name(state: ModelTensor, again: ModelTensor) -> None:
    """Notes that a tensor has been met again, in another place."""
    if state.role == "constant" and again.role != "constant":  # a saved name comes first
        state.name = again.name
        state.role = again.role
    elif again.name != state.name and (again.role == "constant") == (state.role == "constant"):
        state.aliases.append(again.name)
    state.places += again.places


def _places_in(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str, _Role]]:
    """Yields the dict, the key and the role of each tensor that a module itself has."""
    parameters, buffers = internals.tables_of(module)
    constants = [key for key in buffers if not internals.is_persistent(module, key)]
    for key in parameters:
        yield parameters, key, "parameter"
    for key in buffers:
        if key not in constants:
            yield buffers, key, "buffer"
    # Some models register their constants in a loop over a set, whose order differs by rank.
    for key in sorted(constants):
        yield buffers, key, "constant"


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns the attributes that the user has set on a tensor."""
    return {
        name: value for name, value in vars(tensor).items() if name not in (LIVE_REF, "_is_param")
    }


def memory_of(tensor: torch.Tensor) -> int:
    """Returns a number that is equal for tensors that share their memory."""
    if LIVE_REF in vars(tensor):
        return id(vars(tensor)[LIVE_REF].storage)
    return id(tensor.untyped_storage())


def _checked(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Returns `tensor`. Raises unless it is a plain dense tensor with a shape."""
    if torch.nn.parameter.is_lazy(tensor):
        raise ShardirError(
            f"{name!r} has no shape yet; call the model once so that its lazy modules take theirs"
        )
    if (
        tensor.layout != torch.strided
        or tensor.is_quantized
        or internals.is_foreign_subclass(tensor)
    ):
        raise ShardirError(
            f"{name!r} is not a plain dense tensor; give shardir the model before it is wrapped"
        )
    if subclasses.changes_ops(type(tensor)):
        raise ShardirError(
            f"{name!r} is a {type(tensor).__name__}, whose __torch_function__ would not run on "
            "shards; use a plain tensor, and put that code in the module's forward"
        )
    return tensor


def _refuse_shared_memory(states: list[ModelTensor]) -> None:
    """Raises if a parameter shares memory with another of the model's tensors.

    Each gets shards of its own, so the other would not follow the parameter's updates.
    """
    by_memory: defaultdict[int, list[tuple[ModelTensor, Extent]]] = defaultdict(list)
    for state in states:
        by_memory[memory_of(state.tensor)].append((state, Extent.of(state.tensor)))
    for neighbours in by_memory.values():
        for (first, here), (second, there) in combinations(neighbours, 2):
            # The extents of two columns of one matrix overlap, although no elements do.
            is_certain = (
                here.start == there.start
                or first.tensor.is_contiguous()
                or second.tensor.is_contiguous()
            )
            if here.overlaps(there) and is_certain and "parameter" in (first.role, second.role):
                kinds = (
                    "two parameters" if first.role == second.role else "a parameter and a buffer"
                )
                raise ShardirError(
                    f"{first.name!r} and {second.name!r} are {kinds} that share memory; tie them "
                    "by assigning the parameter itself, not its .data, or part them with clone()"
                )
