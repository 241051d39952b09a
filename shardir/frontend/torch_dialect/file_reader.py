"""A file's function as a module."""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import starmap
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.parser import Parser

from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.origin import Origin, Phase
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.symbols import declare_symbols
from shardir.dialects.dist.types import Tensor, is_float, tensor_type
from shardir.dialects.sizes import Guard, symbols_in
from shardir.errors import ShardirError
from shardir.frontend.importer.core import shape_of
from shardir.frontend.importer.importer import Importer, origin_attr
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.torch_dialect.declared_dtypes import call_as_declared
from shardir.frontend.torch_dialect.file import OWN_FILE, File, source_position
from shardir.frontend.torch_dialect.numbers import NUMBER_TYPES, DataNumber, as_tensor, with_data_numbers
from shardir.frontend.torch_dialect.open_dims import (
    OPEN,
    check_rules,
    completed,
    has_symbols,
    require_shape,
    reshaped,
    sliced,
)
from shardir.frontend.torch_dialect.reader import Reader, mlir
from shardir.frontend.torch_dialect.shape_functions import inferred
from shardir.frontend.torch_dialect.symbols import MisfitError, Sizes
from shardir.frontend.tracing.tape import flat
from shardir.frontend.training.startup import Startup
from shardir.interop.assumptions import Assumptions
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES
from shardir.interop.private.tracing import OpOverload

_VIEWS = ("aten.view.default", "aten.view_copy.default", "aten._unsafe_view.default", "aten.reshape.default")


class FileReader(Reader):
    """Reads the file once, with given sizes for its arguments."""

    def __init__(self, file: File, sizes: Sizes) -> None:
        self.block, self.startup = Block(), Startup()
        super().__init__(Importer(self.block))
        self.file, self.sizes, self.where, self.position = file, sizes, f"{file.name}:1:1", 0
        self.assumptions = Assumptions(lambda: (self.where, 0))
        self._weights: dict[Any, SSAValue] = {}

    def module(self, mesh: Mesh) -> ModuleOp:
        try:
            with self.assumptions.recording() if self.sizes.symbols else nullcontext():
                main = self._main()
        except ShardirError as error:
            raise self._misfit(error.message) from None
        except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError, AttributeError) as error:
            raise self._misfit(f"malformed operands or types ({error})") from None
        states = list(self.startup.states.values())
        module = ModuleOp([MeshOp.of(mesh), *states, *([self.startup.function()] if states else []), main])
        declare_symbols(module, self.sizes.symbols, self._guards())
        return module

    def call(self, op: OpOverload, args: Args, outs: list[Tensor | None] | None) -> Sequence[SSAValue | None]:
        if outs is None:
            return super().call(op, args, outs)
        if any(isinstance(item, DataNumber) for item in flat(list(args.values()))):
            return self._call_on_data(op, args, outs)
        return call_as_declared(self.b, op, args, outs, self._call_with_sizes)

    def _call_with_sizes(self, op: OpOverload, args: Args, outs: list[Tensor | None]) -> Sequence[SSAValue | None]:
        """Fills in the sizes that the file leaves open."""
        if not has_symbols(args) and not any(out and OPEN in out.shape for out in outs):
            return self.b.call(op, args, outs)
        if str(op) == "aten.slice.Tensor" and outs[0] and outs[0].shape[args["dim"]] == OPEN:
            require_shape(outs[0].shape, shape_of(result := sliced(self.b, args)))
            return [result]
        if str(op) in _VIEWS and outs[0]:
            found = [
                outs[0]._replace(shape=reshaped(shape_of(args["self"]), args["size" if "size" in args else "shape"]))
            ]
        else:
            found = inferred(op, args)
        emitted = len(self.b.emitted)
        results = self.b.call(op, args, list(starmap(completed, zip(outs, found, strict=True))))
        check_rules(self.b.emitted[emitted:])
        return results

    def _call_on_data(self, op: OpOverload, args: Args, outs: list[Tensor | None]) -> Sequence[SSAValue | None]:
        """A tensor may give the results a wider dtype than the number would, which a cast undoes."""
        fill = next((name for name in ("fill_value", "s") if isinstance(args.get(name), DataNumber)), None)
        if fill and outs[0]:
            (blank,) = self.call(op, args | {fill: 0}, outs)
            return [blank and self.b.expand(self.b.cast(args[fill].value, outs[0].dtype), shape_of(blank))]
        results = super().call(*with_data_numbers(op, args), None)
        return [result and out and self.b.cast(result, out.dtype) for result, out in zip(results, outs, strict=True)]

    def _main(self) -> FuncOp:
        """A number among the arguments or the results becomes a tensor with no dims."""
        function, arguments = self.file.function, list[Any]()
        self.locate(function)
        for argument, shape in zip(function.regions[0].blocks[0].arguments, self.sizes.shapes, strict=True):
            tensor = self.type_of(argument)
            type_ = tensor_type(shape, tensor.dtype if tensor else NUMBER_TYPES[str(argument.type)])
            value = self.block.insert_arg(type_, len(self.block.args))
            arguments.append(value if tensor else DataNumber(value))
        results = flat(self.read(function, arguments))
        if not all(isinstance(result, (SSAValue, DataNumber, int, float, *SYMBOLIC_TYPES)) for result in results):
            raise ShardirError("the function's results must be tensors or numbers")
        results = [result if isinstance(result, SSAValue) else as_tensor(self.b, result) for result in results]
        self.block.add_op(ReturnOp(*results))
        return FuncOp("main", (self.block.arg_types, [result.type for result in results]), Region(self.block))

    def _misfit(self, message: str) -> MisfitError:
        return MisfitError(ShardirError(message, self.where), self.position, list(self.assumptions.guards))

    def _guards(self) -> list[Guard]:
        for guard, ((where, _), is_conversion) in self.assumptions.guards.items():
            if is_conversion and guard not in self.sizes.required:
                names = " and ".join(map(str, symbols_in(guard.size)))
                raise ShardirError(f"this op needs a fixed size for {names}; export it with that dim static", where)
        return list(dict.fromkeys([*self.sizes.required, *self.assumptions.guards]))

    def locate(self, op: Any) -> None:
        """An op has a place in the file, unless the file gives it one in the model's source."""
        file, line, column = source_position(op.location) or ("", 0, 0)
        self.b.origin = self.b.location = None
        self.position += 1
        if file == OWN_FILE:
            self.where = f"{self.file.name}:{line}:{column}"
            self.b.location = FileLineColLoc(StringAttr(self.file.name), IntAttr(line), IntAttr(column))
        elif file:
            self.b.origin = origin_attr(Origin(Phase.FORWARD, "", file, line))

    def literal(self, op: Any) -> SSAValue:
        attribute, out = op.attributes["value"], self.type_of(op.result)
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
        if getattr(attribute, "is_splat", False) and not out.dtype.startswith("complex"):
            return b.full(out, attribute.get_splat_value().value)
        if out.dtype == "i1" and isinstance(attribute, mlir.DenseElementsAttr) and hasattr(attribute, "is_splat"):
            return b.literal(out, np.array(attribute).tobytes())
        if (resource := re.match(r'dense_resource<"?(.*?)"?> :', text := str(attribute))) is None:
            dense = Parser(Context(), text).parse_attribute()
            return b.literal(out, dense.data.data if isinstance(dense, DenseIntOrFPElementsAttr) else b"")
        if resource[1] not in self.file.resources:
            raise ShardirError(f"the file lacks the data of {resource[1]}; write it without eliding large elements")
        return b.literal(out, bytes.fromhex(self.file.resources[resource[1]]))
