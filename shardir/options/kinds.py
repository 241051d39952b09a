"""The kinds of value that an option can take.

A kind checks a user's value and brings it into one form.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NoReturn

from shardir.options.cluster import Cluster
from shardir.support.errors import ShardirError, did_you_mean

AUTO = "auto"
"""The value that leaves an option to the compiler."""

_QUANTITY = re.compile(r"(\d{1,30}(?:\.\d*)?(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?)b?)?", re.IGNORECASE)
_CALL = re.compile(r"[0-9]{1,5}[FBW][0-9]{1,5}")

Bounds = tuple[int, int | None]
"""The least size of a dim and the largest, if it has one."""


class Kind(ABC):
    """How the values of an option are checked, and how a program stores them."""

    accepts: Any
    """The type that signatures show."""
    in_pipeline: Any = str
    """The type that a pipeline's text is converted to, as in `auto-parallel{zero=1}`."""

    @abstractmethod
    def checked(self, name: str, value: Any) -> Any:
        """Returns the value as `Options` holds it.

        Raises a `ShardirError` that names the option if it is not valid.
        """

    def stored(self, value: Any) -> Any:
        """Returns the value as a program holds it: numbers, text, and lists and dicts of those."""
        return value

    def loaded(self, value: Any) -> Any:
        """Returns the value whose `stored` form this is."""
        return value


class OneOf(Kind):
    """One of a few values, which all have the same type."""

    def __init__(self, *choices: Any) -> None:
        self.choices = choices
        self.accepts = self.in_pipeline = type(choices[0])

    def checked(self, name: str, value: Any) -> Any:
        if type(value) is self.in_pipeline and value in self.choices:
            return value
        close = did_you_mean(value, map(str, self.choices)) if isinstance(value, str) else ""
        raise ShardirError(
            f"{name}={value!r:.100} is not valid: the choices are {self._listed()}{close}"
        )

    def _listed(self) -> str:
        return ", ".join(map(repr, self.choices))


class PlanChoice(OneOf):
    """A planner's name, or a dict.

    A dict is written into the program's types, and is then stored as "given".
    """

    def __init__(self, *planners: str) -> None:
        super().__init__(*planners)
        self.accepts = str | Mapping[str, str]

    def checked(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, str) and value == "given":
            return value
        return super().checked(name, value)

    def stored(self, value: Any) -> Any:
        return "given" if isinstance(value, Mapping) else value

    def _listed(self) -> str:
        return f"{super()._listed()}, or a dict"


class ScheduleChoice(OneOf):
    """A schedule's name, or its calls.

    The pass `pipeline` checks that those are complete and can run.
    """

    def checked(self, name: str, value: Any) -> Any:
        words = value.split() if isinstance(value, str) else []
        if not any(map(_CALL.fullmatch, words)):
            return super().checked(name, value)
        for word in words:
            if not _CALL.fullmatch(word):
                wanted = "a stage, F, B or W, and a microbatch, such as '1B0'"
                _refuse(f"a call in {name}", wanted, word)
        return " ".join(words)

    def _listed(self) -> str:
        return f"{super()._listed()}, or calls such as '0F0 0F1 0B0 0B1'"


class Count(Kind):
    """An integer from 1 to `most`."""

    accepts = in_pipeline = int

    def __init__(self, most: int) -> None:
        self.most = most

    def checked(self, name: str, value: Any) -> int:
        if type(value) is not int or not 0 < value <= self.most:
            _refuse(name, f"an integer from 1 to {self.most}", value)
        return value


class CountOrAuto(Count):
    """A count, or "auto"."""

    accepts = int | str
    in_pipeline = int | str

    def checked(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and value != AUTO:
            _refuse(name, f"an integer from 1 to {self.most}, or {AUTO!r}", value)
        return value if isinstance(value, str) else super().checked(name, value)


class CountsByModule(Count):
    """One count, or a dict from globs of modules to counts.

    A pipeline writes an entry as `lm_head:8`.
    """

    accepts = int | Mapping[str, int]
    in_pipeline = tuple[str, ...]

    def checked(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple) and all(isinstance(entry, str) for entry in value):
            value = dict(map(_glob_and_count, value))
        counts = value if isinstance(value, Mapping) else {"*": value}
        if not all(isinstance(glob, str) for glob in counts):
            _refuse(name, "a count, or a dict from module names to counts", value)
        return {glob: Count.checked(self, name, count) for glob, count in counts.items()}

    def stored(self, value: Any) -> Any:
        """Returns a list, since the order of the globs counts."""
        return [f"{glob}:{count}" for glob, count in value.items()]


class PositiveNumber(Kind):
    """A float above 0, which may be infinite."""

    accepts = in_pipeline = float

    def checked(self, name: str, value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or math.isnan(value) or float(value) <= 0:
            _refuse(name, "a positive number", value)
        return float(value)


class Seconds(Kind):
    """A time from 0 up, which may be infinite."""

    accepts = in_pipeline = float

    def checked(self, name: str, value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not float(value) >= 0:
            _refuse(name, "a number of seconds", value)
        return float(value)


class Bytes(Kind):
    """A size of memory, as a number or as text such as "80GB"."""

    accepts = int | float | str
    in_pipeline = int

    def checked(self, name: str, value: Any) -> int:
        try:
            count = parse_quantity(value) if isinstance(value, str) else int(value)
        except (TypeError, ValueError, OverflowError):
            _refuse(name, "a number of bytes, or text such as '80GB'", value)
        if isinstance(value, bool) or not 0 < count < 1 << 63:
            _refuse(name, "a positive number of bytes", value)
        return count


class ModuleNames(Kind):
    """Names or globs of the model's modules. `export` checks that each matches one."""

    accepts = str | Sequence[str]
    in_pipeline = tuple[str, ...]

    def checked(self, name: str, value: Any) -> tuple[str, ...]:
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or not all(isinstance(item, str) for item in names):
            _refuse(name, "a list of module names", value)
        return tuple(names)


class SomeOf(Kind):
    """Any number of some words."""

    accepts = str | Sequence[str]
    in_pipeline = tuple[str, ...]

    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def checked(self, name: str, value: Any) -> tuple[str, ...]:
        words = [value] if isinstance(value, str) else value
        if not isinstance(words, list | tuple) or not all(word in self.choices for word in words):
            _refuse(name, f"a list of {', '.join(map(repr, self.choices))}", value)
        return tuple(choice for choice in self.choices if choice in words)


class InputLayouts(Kind):
    """Layouts by key or position. `export` checks the entries against the batch."""

    accepts = Mapping[Any, str]

    def checked(self, name: str, value: Any) -> dict[Any, str]:
        if not isinstance(value, Mapping):
            _refuse(name, "a dict from the batch's keys or positions to layouts", value)
        return dict(value)


class DynamicDims(Kind):
    """True, False, or bounds by dim, perhaps within a dict by input.

    `export` checks the entries against the batch.
    """

    accepts = bool | Sequence[int] | Mapping[Any, Any]

    def checked(self, name: str, value: Any) -> bool | dict[Any, Any]:
        if isinstance(value, bool):
            return value
        if not isinstance(value, Mapping):
            return self._dims(name, value)
        # An int key is a dim of all inputs. With a dict as its entry, it is an input's position.
        by_input = {
            key: entry
            for key, entry in value.items()
            if isinstance(entry, Mapping) or type(key) is not int
        }
        of_all_inputs = {key: entry for key, entry in value.items() if key not in by_input}
        dims = self._dims(name, of_all_inputs)
        return dims | {key: self._dims(name, entry) for key, entry in by_input.items()}

    def _dims(self, name: str, value: Any) -> dict[int, Bounds]:
        is_collection = isinstance(value, Mapping | list | tuple)
        if not is_collection or any(type(dim) is not int for dim in value):
            examples = "{1: 2048} or {'input_ids': {1: (8, 2048)}}"
            _refuse(name, f"a bool, or dims with their bounds, as in {examples}", value)
        bounds = value if isinstance(value, Mapping) else dict.fromkeys(value)
        return {dim: self._bounds(name, bounds[dim]) for dim in bounds}

    def _bounds(self, name: str, value: Any) -> Bounds:
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        pair: Any = value if is_pair else (1, value)
        least, most = pair
        has_least = type(least) is int and least >= 1
        is_valid = has_least and (most is None or (type(most) is int and most >= least))
        if not is_valid:
            wanted = "None, a largest size, or a pair of sizes from 1 up"
            _refuse(f"each bound in {name}", wanted, value)
        return least, most


class Hardware(Kind):
    """A `Cluster`, or whatever `Cluster.of` makes one of."""

    accepts = Cluster | str | os.PathLike | Mapping

    def checked(self, name: str, value: Any) -> Cluster:
        return Cluster.of(value)

    def stored(self, value: Cluster) -> Any:
        return value.stored

    def loaded(self, value: Any) -> Cluster:
        return Cluster.from_stored(value)


def parse_quantity(text: str) -> int:
    """Returns the count that text such as `512`, `80GB`, `80e9` or `64GiB` stands for.

    Raises a `ValueError` for any other text.
    """
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        return int(text)
    digits, prefix, is_binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    number = int(digits) if digits.isdigit() else float(digits)
    value = number * (1024 if is_binary else 1000) ** power
    if not power and value != int(value):
        raise ValueError(text)
    return int(value)


def _glob_and_count(entry: str) -> tuple[str, object]:
    """Splits `lm_head:8`. A count that is no number stays text, for the error that refuses it."""
    glob, colon, count = entry.rpartition(":")
    is_number = re.fullmatch("[0-9]{1,9}", count)
    return (glob if colon else "*"), (int(count) if is_number else count)


def _refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise ShardirError(f"{name} must be {wanted}, not {value!r:.100}") from None
