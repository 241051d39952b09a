"""The arguments and results of a program, and how they map to the caller's batch and outputs."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.calls import seeds_of, yield_of
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.symbols import Binder
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import entry_of, return_of
from shardir.dialects.row_plan import row_arguments, row_symbols
from shardir.dialects.sizes import Number, Symbol, Values
from shardir.interop import trees
from shardir.interop.dtypes import DTYPES
from shardir.support.caches import note_new_shape
from shardir.support.errors import ShardirError

Spec = tuple[tuple[int, ...], torch.dtype]

_MAX_BINDINGS = 1024


class Results(NamedTuple):
    """What one run of a program returns, as global values."""

    output: Any
    metrics: Any
    grad_norm: torch.Tensor | None
    sharded: Sequence[Any] = ()
    """As `Shards`: the convention's stored results, then any gradients, then their divisor."""


class RowArguments(NamedTuple):
    """What one rank gets from a packed program's row plan."""

    tensors: list[torch.Tensor]
    symbols: Values


class Binding(NamedTuple):
    """The values of a program's symbols in one step, and the layouts that follow from them."""

    symbols: Values
    inputs: list[Layout | None]
    results: list[tuple[Layout, torch.dtype] | None]
    """First those that the program yields."""
    seeds: list[Layout | None]
    """What a program that yields is resumed with. One that it does not use has None."""
    rows: Mapping[int, RowArguments] | None = None
    """For a packed program, the plan for this very batch, by rank."""


class ProgramSignature:
    """Flattens a batch into a program's arguments, and rebuilds outputs from its results.

    The arguments are the batch, then any seeds of a backward pass, then the hyperparameters. The
    results are the outputs, the metrics, those that stay sharded, and the gradient norm. A program
    without trees, such as one written by hand, takes its arguments by position. Those that a row
    plan gives are left out here: see `row_arguments.py`.
    """

    def __init__(self, module: ModuleOp) -> None:
        entry = entry_of(module)
        convention = convention_of(module)
        self.needs_model = convention.needs_model
        self.has_norm = bool(convention.grad_norm)
        self.input_tree = convention.inputs
        self.output_tree = convention.outputs
        self.metrics_tree = convention.metrics
        self.stored = convention.stored
        self.gradients = convention.gradients
        self.hyperparameters = [(item.group, item.name) for item in convention.hyperparameters]
        self.deferred = convention.deferred

        types = list(entry.body.block.arg_types)
        from_plan = row_arguments(module)
        del types[from_plan.start : from_plan.stop]
        input_count = len(types) - len(self.hyperparameters)
        batch_count = input_count - convention.seeds
        input_types = types[:input_count]
        self.inputs = [layout_of(t) if is_tensor(t) else None for t in input_types]
        self.specs = [_spec_of_type(t) if is_tensor(t) else None for t in input_types]
        self.seed_dtypes = [spec[1] for spec in self.specs[batch_count:] if spec]
        seeds = {index: layout_of(op.result) for index, op in seeds_of(entry).items()}
        self._seeds = [seeds.get(index) for index in range(max(seeds, default=-1) + 1)]
        shapes = [spec[0] for spec in self.specs[:batch_count] if spec]
        self._binder = Binder(module, shapes, but=row_symbols(module))
        self._cached_binding = lru_cache(_MAX_BINDINGS)(self._binding)
        if input_count < 0 or any(map(is_tensor, types[input_count:])):
            raise ShardirError(
                "shardir.hyperparameters lists more than the f64 arguments that the program ends "
                "with"
            )
        _require_leaves(self.input_tree, batch_count, "inputs")

        pause = yield_of(entry)
        yielded_types = pause.operand_types if pause else ()
        self.yielded = len(yielded_types)
        results = [*yielded_types, *return_of(entry).operand_types]
        self.results = [
            (layout_of(t), _spec_of_type(t)[1]) if is_tensor(t) else None for t in results
        ]
        has_divisor = self.has_norm and bool(self.gradients)
        sharded = self.stored + convention.input_gradients + len(self.gradients) + has_divisor
        gathered = len(results) - self.has_norm - sharded
        self.sharded = range(gathered, gathered + sharded)
        """The positions of the results that are not gathered."""
        self._output_count = gathered - (_leaf_count(self.metrics_tree) or 0)
        _require_leaves(self.metrics_tree, gathered - max(self._output_count, 0), "metrics")
        _require_leaves(self.output_tree, self._output_count, "outputs")

    def leaves(self, batch: Any) -> list[Any] | None:
        """Returns the batch's values in argument order, or None if it has another structure."""
        if self.input_tree is not None:
            return leaves_of(self.input_tree, batch)
        values = list(batch) if isinstance(batch, tuple | list) else [batch]
        kinds = [torch.Tensor if spec else int | float for spec in self.specs]
        matches = len(values) == len(kinds) and all(map(isinstance, values, kinds))
        return values if matches else None

    @property
    def symbols(self) -> Sequence[Symbol | Number]:
        return self._binder.symbols

    def fits(self, leaves: Sequence[Any]) -> bool:
        """Returns whether the leaves have the arguments' dtypes and shapes.

        With symbols, the shapes are left to `bind`, which can say what is wrong with them.
        """
        specs = list(map(spec_of, leaves))
        if not self.symbols:
            return specs == self.specs
        return [spec and spec[1] for spec in specs] == [spec and spec[1] for spec in self.specs]

    def bind(self, leaves: Sequence[Any], numbers: Values | None = None) -> Binding:
        """Returns the binding for a batch, or raises if the program's bounds or guards refuse it.

        `numbers` gives the symbols that are no input's dim.
        """
        if not self.symbols:
            return Binding({}, self.inputs, self.results, self._seeds)
        shapes = tuple(leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor))
        given = ((s.name, numbers[s.name]) for s in self.symbols if numbers and s.name in numbers)
        return self._cached_binding(shapes, tuple(given))

    def _binding(
        self, shapes: Sequence[torch.Size], numbers: Sequence[tuple[str, float]]
    ) -> Binding:
        note_new_shape()
        values = self._binder(shapes, dict(numbers))
        inputs = [layout and layout.evaluated(values) for layout in self.inputs]
        results = [result and (result[0].evaluated(values), result[1]) for result in self.results]
        seeds = [layout and layout.evaluated(values) for layout in self._seeds]
        return Binding(values, inputs, results, seeds)

    def unpack(self, results: Sequence[Any], symbols: Values) -> Results:
        """Returns a run's flat results in the structure that the model gave them."""
        outputs = results[: self._output_count]
        rest = results[self._output_count :]
        metrics = {} if self.metrics_tree is None else _filled(self.metrics_tree, rest, symbols)
        grad_norm = rest[-1] if self.has_norm else None
        sharded = [results[position] for position in self.sharded]
        return Results(self._output(outputs, symbols), metrics, grad_norm, sharded)

    def _output(self, results: Sequence[Any], symbols: Values) -> Any:
        if self.output_tree is not None:
            return _filled(self.output_tree, results, symbols)
        if len(results) == 1:
            return results[0]
        return tuple(results) or None

    def __str__(self) -> str:
        spellings = [_format(spec) for spec in self.specs]
        if self.input_tree:
            return _without_quotes(trees.unflatten(self.input_tree, spellings))
        return _without_quotes(tuple(spellings))


def _filled(tree: trees.Tree, tensors: Sequence[Any], symbols: Values) -> Any:
    return trees.unflatten(trees.evaluated(tree, symbols) if symbols else tree, tensors)


def leaves_of(
    tree: trees.Tree, batch: Any, numbers: list[Any] | None = None
) -> list[torch.Tensor] | None:
    """Returns the batch's tensors, or None if it lacks the tree's structure.

    A tensor also passes for a tuple of one.
    """
    found = trees.match(tree, batch, numbers)
    if found is None and isinstance(batch, torch.Tensor):
        return trees.match(tree, (batch,))
    return found


def spec_of(value: Any) -> Spec | None:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None


def describe(batch: Any) -> str:
    """Returns a batch as text for a message, such as `(int64[8, 16], float32[8])`."""
    tensors, tree = trees.flatten(batch)
    spellings = [_format(spec_of(tensor)) for tensor in tensors]
    return _without_quotes(trees.unflatten(tree, spellings))


def _without_quotes(spelled: Any) -> str:
    return repr(spelled).replace("'", "")


def _format(spec: Spec | None) -> str:
    return f"{str(spec[1]).removeprefix('torch.')}{list(spec[0])}" if spec else "float"


def _spec_of_type(type_: Any) -> Spec:
    return tensor_of(type_).shape, DTYPES[tensor_of(type_).dtype]


def _leaf_count(tree: Any) -> int | None:
    """Returns the number of leaves, or None if `tree` is not a well-formed tree."""
    try:
        count = len(trees.paths(tree))
        trees.unflatten(tree, range(count))
    except (KeyError, TypeError, ValueError, AttributeError, StopIteration):
        return None
    return count


def _require_leaves(tree: Any, count: int, name: str) -> None:
    if tree is not None and _leaf_count(tree) != count:
        raise ShardirError(f"shardir.{name} is not a tree of the program's {count} {name}")
