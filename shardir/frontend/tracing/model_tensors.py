"""A model's parameters and buffers."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal, NamedTuple

import torch

from shardir.interop.private import subclasses
from shardir.interop.private import tracing as internals
from shardir.support.errors import ShardirError

LIVE_REF = "_shardir_ref"
"""The attribute in which a live tensor keeps what it refers to."""


@dataclass(eq=False)
class ModelTensor:
    """One tensor, under every name that the model has for it."""

    name: str
    role: Literal["parameter", "buffer", "constant"]
    tensor: torch.Tensor
    aliases: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """Each dict and key under which a module reads it."""

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def dtype(self, precision: torch.dtype | None) -> torch.dtype:
        rounded = self.role == "parameter" and self.tensor.is_floating_point()
        return precision if precision and rounded else self.tensor.dtype

    def dress(self, proxy: torch.Tensor) -> None:
        """Gives the tensor's proxy in a trace the attributes and the subclass that the model's code may look for."""
        proxy.__class__ = subclasses.deriving_from(type(proxy), type(self.tensor))
        vars(proxy).update(attributes_of(self.tensor))

    def take_attributes(self, proxy: torch.Tensor) -> None:
        """Sets the attributes that the model's code has set on the proxy."""
        own = vars(self.tensor)
        own.update(
            {
                name: value
                for name, value in attributes_of(proxy).items()
                if own.get(name, own) is not value
            }
        )


class Extent(NamedTuple):
    """The bytes of its storage from a tensor's first element to its last."""

    start: int
    end: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Extent":
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start = int(tensor.storage_offset()) * tensor.itemsize
        return Extent(start, start + (last + 1) * tensor.itemsize if tensor.numel() else start)

    def overlaps(self, other: "Extent") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)

    def contains(self, other: "Extent") -> bool:
        return self.start <= other.start and other.end <= self.end


def tensors_in(model: torch.nn.Module) -> list[ModelTensor]:
    """A model's tensors in the order of `model.state_dict()`, with the non-persistent buffers among them."""
    states: dict[int, ModelTensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.jit.ScriptModule):
            raise ShardirError(
                f"{path or 'the model'} is TorchScript; give shardir the Python module that it came from"
            )
        parameters, buffers = internals.tables_of(module)
        # Some models register the buffers that they do not save in a loop over a set, whose order differs by rank.
        in_order = sorted(
            buffers, key=lambda key: "" if internals.is_persistent(module, key) else key
        )
        for table, key in [
            *((parameters, key) for key in parameters),
            *((buffers, key) for key in in_order),
        ]:
            if (tensor := table[key]) is None:
                continue
            name = f"{path}.{key}" if path else key
            role = (
                "parameter"
                if table is parameters
                else "buffer"
                if internals.is_persistent(module, key)
                else "constant"
            )
            state = states.setdefault(id(tensor), ModelTensor(name, role, _checked(tensor, name)))
            if state.role == "constant" and role != "constant":
                state.name, state.role = name, role
            elif name != state.name and (role == "constant") == (state.role == "constant"):
                state.aliases.append(name)
            state.places.append((table, key))
    _refuse_shared_memory(list(states.values()))
    return list(states.values())


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that the user has set."""
    return {
        name: value for name, value in vars(tensor).items() if name not in (LIVE_REF, "_is_param")
    }


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share their memory."""
    return id(
        vars(tensor)[LIVE_REF].storage if LIVE_REF in vars(tensor) else tensor.untyped_storage()
    )


def _checked(tensor: torch.Tensor, name: str) -> torch.Tensor:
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
            f"{name!r} is a {type(tensor).__name__}, whose __torch_function__ would not run on shards; "
            "use a plain tensor, and put that code in the module's forward"
        )
    return tensor


def _refuse_shared_memory(states: list[ModelTensor]) -> None:
    """Each of a model's tensors gets shards of its own, so one that shared a parameter's memory would not follow it."""
    by_memory: defaultdict[int, list[tuple[ModelTensor, Extent]]] = defaultdict(list)
    for state in states:
        by_memory[memory_of(state.tensor)].append((state, Extent.of(state.tensor)))
    for neighbours in by_memory.values():
        for (first, here), (second, there) in combinations(neighbours, 2):
            # With gaps, as between the columns of one matrix, extents can overlap where no elements do.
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
                    f"{first.name!r} and {second.name!r} are {kinds} that share memory; tie them by assigning the "
                    "parameter itself, not its .data, or part them with clone()"
                )
