"""Writes a rank's standalone graph in the `torch` dialect, with torch-mlir's own importer."""

from typing import Any

from torch import fx
from torch_mlir.extras.fx_importer import FxImporter

from shardir.frontend.torch_dialect.bindings import make_context, mlir
from shardir.interop.private.graph_tracing import trace_without_data
from shardir.interop.private.op_schemas import OpOverload
from shardir.support.errors import ShardirError


def write_torch_mlir(graph: fx.GraphModule) -> str:
    """Returns a module whose `@main` is the graph, with the graph's `meta` as its attributes."""
    with make_context() as context:
        importer = FxImporter(context=context)
        try:
            importer.import_stateless_graph(_in_known_ops(graph, context).graph, func_name="main")
        except (NotImplementedError, TypeError, KeyError, ValueError) as error:
            raise ShardirError(f"torch-mlir cannot write this program: {error}") from error
        module = importer.module_op
        for name, value in graph.meta.items():
            module.attributes[f"shardir.{name}"] = _attribute(value)
        _declare_operators(module)
        module.verify()
        return module.get_asm(assume_verified=True)


def _in_known_ops(graph: fx.GraphModule, context: Any) -> fx.GraphModule:
    """Returns the graph with the ATen ops that the dialect lacks decomposed, where torch can."""
    targets = {node.target for node in graph.graph.nodes if isinstance(node.target, OpOverload)}
    names = {op: f"torch.{op}".removesuffix(".default") for op in targets if op.namespace == "aten"}
    unknown = [op for op, name in names.items() if not context.is_registered_operation(name)]
    if not unknown:
        return graph
    examples = (node.meta["val"] for node in graph.graph.find_nodes(op="placeholder"))
    return trace_without_data(graph, [(each.shape, each.dtype) for each in examples], unknown)


def _declare_operators(module: Any) -> None:
    """Says of each op that torch-mlir does not know, such as a collective, that it writes nothing.

    torch-mlir's lowering refuses such an op unless an "extra library" declares that, by a function
    of this name. So the file can serve as its own library.
    """
    body = module.regions[0].blocks[0]
    ops = (view.operation for view in body.operations[0].regions[0].blocks[0].operations)
    names = {op.attributes["name"].value for op in ops if op.name == "torch.operator"}
    for name in sorted(names):
        attributes = {
            "sym_name": mlir.StringAttr.get(f"__torch_mlir_has_value_semantics_fn.{name}"),
            "sym_visibility": mlir.StringAttr.get("private"),
            "function_type": mlir.TypeAttr.get(mlir.FunctionType.get([], [])),
        }
        unknown = mlir.Location.unknown()
        body.append(
            mlir.Operation.create("func.func", attributes=attributes, regions=1, loc=unknown)
        )


def _attribute(value: object) -> object:
    match value:
        case dict():
            return mlir.DictAttr.get({key: _attribute(item) for key, item in value.items()})
        case list() | tuple():
            return mlir.ArrayAttr.get([_attribute(item) for item in value])
        case int():
            return mlir.IntegerAttr.get(mlir.IntegerType.get_signless(64), value)
        case float():
            return mlir.FloatAttr.get_f64(value)
        case _:
            return mlir.StringAttr.get(value)
