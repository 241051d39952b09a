"""Builds a module from a file's function: `@main`, and states for the embedded weights."""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.parser import Parser

from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.origin import Origin, Phase
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.symbols import declare_symbols
from shardir.dialects.dist.types import Tensor, is_float, tensor_type
from shardir.dialects.sizes import Guard, symbols_in
from shardir.frontend.importer.core import shape_of
from shardir.frontend.importer.importer import Importer, origin_attr
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.torch_dialect.bindings import mlir
from shardir.frontend.torch_dialect.declared_dtypes import call_as_declared, cast_results
from shardir.frontend.torch_dialect.file import OWN_FILE, ParsedFile, source_position
from shardir.frontend.torch_dialect.numbers import (
    NUMBER_TYPES,
    DataNumber,
    as_tensor,
    with_data_numbers,
)
from shardir.frontend.torch_dialect.open_dims import (
    OPEN,
    check_rules,
    completed,
    has_symbols,
    require_shape,
    reshaped,
    sliced,
)
from shardir.frontend.torch_dialect.shape_functions import inferred
from shardir.frontend.torch_dialect.size_search import ArgumentSizes, MisfitError
from shardir.frontend.torch_dialect.walker import Walker
from shardir.frontend.tracing.tape import flat
from shardir.frontend.training.startup import Startup
from shardir.interop.assumptions import Assumptions
from shardir.interop.private.op_schemas import OpOverload
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES
from shardir.support.errors import ShardirError

_VIEWS = (
    "aten.view.default",
    "aten.view_copy.default",
    "aten._unsafe_view.default",
    "aten.reshape.default",
)

_MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError, AttributeError)
"""What Python raises when an op of the file has operands of a kind that it cannot have."""


class ModuleReader(Walker):
    """Reads a file once, with one guess at the sizes of its arguments."""

    def __init__(self, file: ParsedFile, sizes: ArgumentSizes) -> None:
        self.block = Block()
        self.startup = Startup()
        super().__init__(Importer(self.block))
        self.file = file
        self.sizes = sizes
        self.where = f"{file.name}:1:1"
        """The place in the file of the op that is being read."""
        self.position = 0
        """How many ops have been read, which tells the search for sizes how far a guess got."""
        self.assumptions = Assumptions(lambda: (self.where, 0))
        self._weights: dict[Any, SSAValue] = {}

    def module(self, mesh: Mesh) -> ModuleOp:
        """Returns the module, or raises a `MisfitError` if an op cannot be read at these sizes."""
        try:
            with self.assumptions.recording() if self.sizes.symbols else nullcontext():
                main = self._main()
        except ShardirError as error:
            raise self._misfit(error.message) from None
        except _MALFORMED as error:
            raise self._misfit(f"malformed operands or types ({error})") from None
        states = list(self.startup.states.values())
        startup = [self.startup.function()] if states else []
        module = ModuleOp([MeshOp.of(mesh), *states, *startup, main])
        declare_symbols(module, self.sizes.symbols, self._guards())
        return module

    def import_call(
        self, op: OpOverload, args: Args, outs: list[Tensor | None] | None
    ) -> Sequence[SSAValue | None]:
        if outs is None:
            return self._call_with_inferred_types(op, args)
        if any(isinstance(item, DataNumber) for item in flat(list(args.values()))):
            return self._call_on_data(op, args, outs)
        return call_as_declared(self.b, op, args, outs, self._call_with_sizes)

    def _call_with_inferred_types(self, op: OpOverload, args: Args) -> Sequence[SSAValue | None]:
        return self.b.import_call(op, args, inferred(op, args))

    def _call_with_sizes(
        self, op: OpOverload, args: Args, outs: list[Tensor | None]
    ) -> Sequence[SSAValue | None]:
        """Imports a call, and works out the sizes of its results that the file leaves open."""
        if not has_symbols(args) and not any(out and OPEN in out.shape for out in outs):
            return self.b.import_call(op, args, outs)
        if str(op) == "aten.slice.Tensor" and outs[0] and outs[0].shape[args["dim"]] == OPEN:
            result = sliced(self.b, args)
            require_shape(outs[0].shape, shape_of(result))
            return [result]
        if str(op) in _VIEWS and outs[0]:
            size = args["size"] if "size" in args else args["shape"]
            found = [outs[0]._replace(shape=reshaped(shape_of(args["self"]), size))]
        else:
            found = inferred(op, args)
        outs = [completed(declared, own) for declared, own in zip(outs, found, strict=True)]
        first_new = len(self.b.emitted)
        results = self.b.import_call(op, args, outs)
        check_rules(self.b.emitted[first_new:])
        return results

    def _call_on_data(
        self, op: OpOverload, args: Args, outs: list[Tensor | None]
    ) -> Sequence[SSAValue | None]:
        """Imports a call that takes a number from a tensor's data, by passing that tensor."""
        for name in ("fill_value", "s"):
            if isinstance(args.get(name), DataNumber) and outs[0]:
                # A fill is that tensor, broadcast. A fill of zeros shows to which shape.
                (zeros,) = self.import_call(op, args | {name: 0}, outs)
                number = self.b.cast(args[name].value, outs[0].dtype)
                return [zeros and self.b.expand(number, shape_of(zeros))]
        results = self._call_with_inferred_types(*with_data_numbers(op, args))
        return cast_results(self.b, results, outs)  # a tensor may widen them more than a number

    def _main(self) -> FuncOp:
        """Returns `@main`, which takes and gives each number as a tensor with no dims."""
        function = self.file.function
        self.locate(function)
        declared = zip(function.regions[0].blocks[0].arguments, self.sizes.shapes, strict=True)
        arguments = [self._new_argument(argument, shape) for argument, shape in declared]
        results = [self._as_result(value) for value in flat(self.read(function, arguments))]
        self.block.add_op(ReturnOp(*results))
        result_types = [result.type for result in results]
        return FuncOp("main", (self.block.arg_types, result_types), Region(self.block))

    def _new_argument(self, declared: Any, shape: Shape) -> SSAValue | DataNumber:
        tensor = self.type_of(declared)
        dtype = tensor.dtype if tensor else NUMBER_TYPES[str(declared.type)]
        value = self.block.insert_arg(tensor_type(shape, dtype), len(self.block.args))
        return value if tensor else DataNumber(value)

    def _as_result(self, value: object) -> SSAValue:
        if isinstance(value, SSAValue):
            return value
        if not isinstance(value, (DataNumber, int, float, *SYMBOLIC_TYPES)):
            raise ShardirError("the function's results must be tensors or numbers")
        return as_tensor(self.b, value)

    def _misfit(self, message: str) -> MisfitError:
        error = ShardirError(message, self.where)
        return MisfitError(error, self.position, list(self.assumptions.guards))

    def _guards(self) -> list[Guard]:
        """Returns the conditions on the symbols under which the module is right.

        Raises if an op took a symbol for its example value, since the file says that it may vary.
        """
        for guard, ((where, _), is_conversion) in self.assumptions.guards.items():
            if is_conversion and guard not in self.sizes.required:
                names = " and ".join(map(str, symbols_in(guard.size)))
                advice = "export it with that dim static"
                raise ShardirError(f"this op needs a fixed size for {names}; {advice}", where)
        return list(dict.fromkeys([*self.sizes.required, *self.assumptions.guards]))

    def locate(self, op: Any) -> None:
        """Gives the next ops the place of `op` in the model's source, or else in the file."""
        file, line, column = source_position(op.location) or ("", 0, 0)
        self.b.origin = self.b.location = None
        self.position += 1
        if file == OWN_FILE:
            self.where = f"{self.file.name}:{line}:{column}"
            self.b.location = FileLineColLoc(
                StringAttr(self.file.name), IntAttr(line), IntAttr(column)
            )
        elif file:
            self.b.origin = origin_attr(Origin(Phase.FORWARD, "", file, line))

    def literal(self, op: Any) -> SSAValue:
        """Imports a literal: as a weight if it has several floats, and else as a constant."""
        attribute = op.attributes["value"]
        out = self.type_of(op.result)
        assert out is not None
        if not is_float(out.dtype) or math.prod(out.shape) < 2:
            return self._contents(self.b, attribute, out)
        # Equal blobs have one name only when they were one tensor, so these are the tied weights.
        if attribute not in self._weights:
            state = self.startup.declare(f"weight{len(self._weights)}", "parameter", out)
            self.startup.persist(self._contents(self.startup.b, attribute, out), state.symbol)
            self._weights[attribute] = self.b.load(state)
        return self._weights[attribute]

    def _contents(self, b: Importer, attribute: Any, out: Tensor) -> SSAValue:
        """Emits the values of a literal's attribute, in whichever form MLIR holds them."""
        if getattr(attribute, "is_splat", False) and not out.dtype.startswith("complex"):
            return b.full(out, attribute.get_splat_value().value)
        is_inline = isinstance(attribute, mlir.DenseElementsAttr) and hasattr(attribute, "is_splat")
        if out.dtype == "i1" and is_inline:
            return b.literal(out, np.array(attribute).tobytes())
        text = str(attribute)
        resource = re.match(r'dense_resource<"?(.*?)"?> :', text)
        if resource is None:
            dense = Parser(Context(), text).parse_attribute()
            data = dense.data.data if isinstance(dense, DenseIntOrFPElementsAttr) else b""
            return b.literal(out, data)
        name = resource[1]
        if name not in self.file.resources:
            raise ShardirError(
                f"the file lacks the data of {name}; write it without eliding large elements"
            )
        return b.literal(out, bytes.fromhex(self.file.resources[name]))
