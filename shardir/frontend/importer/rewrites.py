"""The registry of rewrites: functions that import an ATen call as other, simpler ops.

@rewrite("ones ones_like new_ones")
def _ones(b, args, out):
    return b.full(out, 1)
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xdsl.ir import SSAValue

Args = dict[str, Any]
"""A call's arguments by name, in the order of its schema. Each tensor is an `SSAValue`."""
Rewrite = Callable[..., SSAValue | Sequence[SSAValue] | None]
"""Takes the builder, the `Args` and the type of each result, and returns the results.

It returns None to decline, and the call is then imported as if it had no rewrite.
"""

RewriteT = TypeVar("RewriteT", bound=Rewrite)
REWRITES: dict[str, Rewrite] = {}


def rewrite(names: str) -> Callable[[RewriteT], RewriteT]:
    """Registers a rewrite for the ops in `names`, which spaces separate.

    "sum" names all overloads of an op, and "sum.default" one.
    """

    def register(function: RewriteT) -> RewriteT:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def first_argument(args: Args) -> Any:
    """Returns the first argument, which schemas variously call `self`, `input` or `a`."""
    return next(iter(args.values()))
