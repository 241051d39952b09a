"""Writes a rank's standalone graph in the `torch` dialect, with torch-mlir's own importer."""

from torch import fx
from torch_mlir.extras.fx_importer import FxImporter

from shardir.frontend.torch_dialect.bindings import make_context, mlir
from shardir.support.errors import ShardirError


def write_torch_mlir(graph: fx.GraphModule) -> str:
    """Returns a module whose `@main` is the graph, with the graph's `meta` as its attributes."""
    with make_context() as context:
        importer = FxImporter(context=context)
        try:
            importer.import_stateless_graph(graph.graph, func_name="main")
        except (NotImplementedError, TypeError, KeyError, ValueError) as error:
            raise ShardirError(f"torch-mlir cannot write this program: {error}") from error
        module = importer.module_op
        for name, value in graph.meta.items():
            module.attributes[f"shardir.{name}"] = _attribute(value)
        module.verify()
        return module.get_asm(assume_verified=True)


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
