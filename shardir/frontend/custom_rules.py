"""Sharding rules for custom ops."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

from shardir.dialects.dist.layout import Reduction
from shardir.dialects.rules.rule import Linear, check_notation
from shardir.interop.private.adapters import original_name
from shardir.support import plugins
from shardir.support.errors import ShardirError

CustomOp = TypeVar("CustomOp")

_NAME = re.compile(r"(?:<CustomOpDef\()?(\w+)(?:::|\.)(\w+)(?:\.(\w+))?(?:\)>)?")
"""Matches an op's namespace, name and overload in any of the forms that the decorator takes."""
_declared: dict[str, dict[str, Any]] = {}


def sharding_rule(
    spec: str,
    *,
    reduce: Reduction | None = None,
    whole: Iterable[str] = (),
    linear: Linear = (),
    sizes: Mapping[str, int] | None = None,
    broadcast: bool = False,
) -> Callable[[CustomOp], CustomOp]:
    """Gives a `torch.library` op a rule, which `check_rule` can test. Else the op runs replicated.

    The decorator takes what `torch.library.custom_op` returns, an entry of `torch.ops`, or a name
    such as `"mylib::norm"`. The op must give the right shard when it is called on shards with its
    other arguments unchanged.

    spec:      the dims of the tensor arguments and results, as in `"...k,kj->...j"`. `(ab)` is a
               product of factors, `_` a dim that stays whole, and `...` any number of broadcast
               dims.
    reduce:    `"sum"`, `"max"` or `"min"`: how a result reduces the factors that it lacks. Else
               they stay whole.
    whole:     letters that must not be split, although the results have them.
    linear:    the operands that the op is linear in: `"each"` alone, `"all"` together, or lists of
               positions. A partial sum in those needs no all-reduce first.
    sizes:     the sizes of letters that occur only in products.
    broadcast: whether a dim of size 1 may stand for a larger one.
    """
    check_notation(spec, reduce, linear)
    if unknown := sorted({*whole, *(sizes or ())}.difference(filter(str.isalpha, spec))):
        raise ShardirError(f"{unknown[0]!r} is not a letter of the rule {spec!r}")
    options = {
        "reduce": reduce,
        "whole": list(whole),
        "linear": linear,
        "sizes": dict(sizes or {}),
        "broadcast": broadcast,
    }
    rule = {"spec": spec} | {name: value for name, value in options.items() if value}

    def declare(op: CustomOp) -> CustomOp:
        if (target := target_of(op)).startswith("aten."):
            raise ShardirError(
                f"{target} is torch's own op; wrap it in a custom op to give it another rule"
            )
        _declared[target] = rule
        return op

    return declare


def declared_rule(target: str) -> dict[str, Any] | None:
    """Returns the `rule` attribute for an `aten.call` of `target`, if the user has given one."""
    _load_installed_rules()
    return _declared.get(original_name(target))


@cache
def _load_installed_rules() -> None:
    """Imports the installed packages' rules. One that the user has declared takes precedence."""
    own = dict(_declared)
    for entry in plugins.installed(plugins.RULES).values():
        plugins.load(entry)
    _declared.update(own)


def target_of(op: object) -> str:
    """Returns an op's full name, as in `mylib.norm.default`."""
    if not (match := _NAME.fullmatch(str(op))):
        raise ShardirError(
            f"{op!r} is not a torch.library op; put @sharding_rule above @torch.library.custom_op"
        )
    return ".".join(match.groups("default"))
