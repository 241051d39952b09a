"""`constrain` and `manual`, with which a model's own code says where its activations lie."""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch

from shardir.dialects.dist.notation import axes_by_dim
from shardir.frontend.tracing.manual.regions import current_placing, tensors_in
from shardir.session.fallback.placing import note_untraced
from shardir.support.errors import ShardirError

Layouts = Sequence[str | None] | str


def constrain(x: torch.Tensor, layout: str) -> torch.Tensor:
    """Returns `x`, which a compiled program then holds in `layout`, as it does the gradient of `x`.

    In `constrain(x, "[?, tp]")`, `tp` splits the second dim, and the compiler chooses for the first.
    A `_` keeps a dim whole. Outside shardir it returns `x` itself.
    """
    if not isinstance(x, torch.Tensor) or not isinstance(layout, str):
        raise ShardirError(
            f"expected constrain(tensor, '[?, tp]'), but got {type(x).__name__} and {layout!r:.100}"
        )
    if placing := current_placing():
        return placing.constrain(x, layout)
    note_untraced("shardir.constrain", [x])
    return x


def manual(fn: Callable[..., Any], inputs: Layouts, outputs: Layouts) -> "Manual":
    """Returns a function that runs `fn` on each rank's shards, where it may call `collectives`.

    The axes that the layouts name are manual, and the rest stay automatic. Outside shardir it is
    `fn` on whole tensors.

    Args:
        inputs: a layout for each tensor among the positional arguments, which `fn` gets its shard
            of. The shards must be equal in size. None passes a tensor whole, as are keyword
            arguments and all else that `fn` reads.
        outputs: a layout for each tensor that `fn` returns, which says how the ranks' results make
            up the whole. Along a manual axis that it does not name, they must be the same.
    """
    if not callable(fn):
        raise ShardirError(f"expected manual(function, inputs, outputs), but got {fn!r:.100}")
    return Manual(fn, _listed("inputs", inputs), _listed("outputs", outputs))


class Manual:
    """A function with the layouts of its manual region. Unlike a closure, it can be pickled."""

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: tuple[str | None, ...],
        outputs: tuple[str | None, ...],
    ) -> None:
        self.fn = fn
        self.inputs = inputs
        self.outputs = outputs
        self.axes = frozenset(name for text in (*inputs, *outputs) if text for name in _axes(text))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = functools.partial(self._checked, **kwargs)
        _check_count("inputs", self.inputs, args, "the call has")
        if placing := current_placing():
            return placing.run_region(function, args, self.inputs, self.outputs, self.axes)
        note_untraced("shardir.manual", tensors_in(args))
        return function(*args)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """Lets it stand in a class, as a method."""
        return self if instance is None else MethodType(self, instance)

    def _checked(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.fn(*args, **kwargs)
        _check_count("outputs", self.outputs, results, "the function returns")
        return results


def _listed(name: str, layouts: Layouts) -> tuple[str | None, ...]:
    listed = [layouts] if isinstance(layouts, str) else layouts
    if not isinstance(listed, list | tuple) or not all(isinstance(x, str | None) for x in listed):
        raise ShardirError(
            f"{name} must be a list of layouts, such as ['[_, tp]'], not {layouts!r}"
        )
    return tuple(listed)


def _axes(layout: str) -> list[str]:
    by_dim, partial = axes_by_dim(layout)
    return [name for names in (*by_dim, partial) for name in names]


def _check_count(name: str, layouts: Sequence[str | None], value: Any, has: str) -> None:
    count = len(tensors_in(value))
    if count != len(layouts):
        raise ShardirError(
            f"a manual region needs one layout for each tensor, but {name}= has {len(layouts)} and "
            f"{has} {count}"
        )
