"""Files that stock torch-mlir wrote: raw or `torch` output, as text in either form or as bytecode."""

import math
import re
from functools import cached_property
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
from shardir.dialects.dist.types import MeshAttr, Tensor, is_float, tensor_type
from shardir.dialects.text.limits import MAX_NESTING, check_limits
from shardir.errors import ShardirError
from shardir.frontend.importer.importer import Importer, origin_attr
from shardir.frontend.importer.torch_dialect import Reader, make_context, mlir
from shardir.frontend.tracing.tape import flat
from shardir.frontend.training.startup import Startup

_BYTECODE = b"ML\xefR"
_OWN_FILE = "-"
"""What MLIR calls the text that it parses."""

_RESOURCE = re.compile(r'^ *"?([^\s"]+)"?: "0x[0-9A-F]{8}([0-9A-F]*)"', re.MULTILINE)


def import_torch_mlir(data: bytes, filename: str, mesh: Mesh) -> ModuleOp:
    """The file's function as `@main`. Its embedded weights become the states `@weight0`, `@weight1`, and so on."""
    with make_context():
        reader = _FileReader(_parse(data, filename), filename)
        try:
            main = reader.main()
        except ShardirError as error:
            raise ShardirError(error.message, reader.where) from None
        except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError, AttributeError) as error:
            raise ShardirError(f"malformed operands or types ({error})", reader.where) from None
    states = list(reader.startup.states.values())
    startup = [reader.startup.function()] if states else []
    return ModuleOp([MeshOp.build([], [], mesh=MeshAttr(mesh)), *states, *startup, main])


def _parse(data: bytes, filename: str) -> Any:
    if not data.startswith(_BYTECODE):
        check_limits(data.decode("latin-1"), filename)  # MLIR's parser has none, and would take the process down
    try:
        return mlir.Module.parse(data)
    except mlir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        # The bindings give a diagnostic's location no fields.
        at = re.fullmatch(rf'loc\("{_OWN_FILE}":([1-9]\d*:\d+)\)', str(first and first.location))
        where = f"{filename}:{at[1] if at else '1:1'}"
        raise ShardirError(first.message if first else "torch-mlir cannot read this file", where) from None


def _position(location: Any) -> tuple[str, int, int] | None:
    for _ in range(MAX_NESTING):
        if hasattr(location, "filename"):
            return location.filename, location.start_line, location.start_col
        location = getattr(location, "callee", None) or getattr(location, "child_loc", None)
    return None


class _FileReader(Reader):
    def __init__(self, module: Any, filename: str) -> None:
        self.block, self.startup = Block(), Startup()
        super().__init__(Importer(self.block))
        self.module, self.filename, self.where = module, filename, f"{filename}:1:1"
        self._weights: dict[Any, SSAValue] = {}

    def main(self) -> FuncOp:
        function = self._entry()
        self.locate(function)
        for argument in function.regions[0].blocks[0].arguments:
            if (tensor := self.type_of(argument)) is None:
                raise ShardirError(f"the function's arguments must be tensors, but one is a {argument.type}")
            self.block.insert_arg(tensor_type(*tensor), len(self.block.args))
        results = flat(self.read(function, self.block.args))
        if not all(isinstance(result, SSAValue) for result in results):
            raise ShardirError("the function's results must be tensors")
        self.block.add_op(ReturnOp(*results))
        return FuncOp("main", (self.block.arg_types, [result.type for result in results]), Region(self.block))

    def locate(self, op: Any) -> None:
        """An op has a place in the file, unless the file gives it one in the model's source."""
        file, line, column = _position(op.location) or ("", 0, 0)
        self.b.origin = self.b.location = None
        if file == _OWN_FILE:
            self.where = f"{self.filename}:{line}:{column}"
            self.b.location = FileLineColLoc(StringAttr(self.filename), IntAttr(line), IntAttr(column))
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

    def _entry(self) -> Any:
        functions = [op.operation for op in self.module.body.operations if op.operation.name == "func.func"]
        defined = {f.attributes["sym_name"].value: f for f in functions if len(f.regions[0].blocks)}
        if len(defined) == 1 or "main" in defined:
            return defined.get("main") or next(iter(defined.values()))
        raise ShardirError(f"expected one function, or one called @main, but the file has {len(defined)}")

    def _contents(self, b: Importer, attribute: Any, out: Tensor) -> SSAValue:
        if getattr(attribute, "is_splat", False) and not out.dtype.startswith("complex"):
            return b.full(out, attribute.get_splat_value().value)
        if out.dtype == "i1" and isinstance(attribute, mlir.DenseElementsAttr) and hasattr(attribute, "is_splat"):
            return b.literal(out, np.array(attribute).tobytes())
        if (resource := re.match(r'dense_resource<"?(.*?)"?> :', text := str(attribute))) is None:
            dense = Parser(Context(), text).parse_attribute()
            return b.literal(out, dense.data.data if isinstance(dense, DenseIntOrFPElementsAttr) else b"")
        if resource[1] not in self._resources:
            raise ShardirError(f"the file lacks the data of {resource[1]}; write it without eliding large elements")
        return b.literal(out, bytes.fromhex(self._resources[resource[1]]))

    @cached_property
    def _resources(self) -> dict[str, str]:
        """The embedded weights by name. They are read from the printed module, since the bindings cannot reach them."""
        return dict(_RESOURCE.findall(self.module.operation.get_asm().rpartition("{-#")[2]))
