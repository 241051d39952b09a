"""Taking a `torch.export.ExportedProgram` for a model.

It becomes a module over its own tensors, and is traced as any other, backward pass included.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import fx
from torch.export import ExportedProgram

from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.support.errors import ShardirError

T = TypeVar("T")

_TORCH = os.path.dirname(torch.__file__) + os.sep


def as_module(model: T | ExportedProgram) -> T | torch.nn.Module:
    """Returns an exported program as a module that shares its tensors, and anything else as it is."""
    if not isinstance(model, ExportedProgram):
        return model
    module: Any = model.module()
    # torch refuses these two, since the graph has one mode. `_Entry` refuses where that matters.
    vars(module).pop("train", None)
    vars(module).pop("eval", None)
    names = list(inspect.signature(module.forward).parameters)
    in_spec: Any = model.call_spec.in_spec
    positional = names[: in_spec.child(0).num_children]
    entry = _Entry(tuple(positional), _first_training_op(module))
    module.register_forward_pre_hook(entry, prepend=True, with_kwargs=True)
    _read_copies_of_written_buffers(module.graph, model.graph_signature.buffers_to_mutate.values())
    _run_ops_in_their_modules(module)
    return module


class _Entry:
    """Lets a dict batch name the arguments that were exported by position, and checks the mode."""

    def __init__(self, positional: tuple[str, ...], training_op: str | None) -> None:
        self._positional = positional
        self._training_op = training_op

    def __call__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._training_op and not module.training:
            raise ShardirError(
                f"the ExportedProgram has {self._training_op} in training mode, so it cannot run in "
                "eval mode; pass the model itself, or export it in eval mode"
            )
        named = [name for name in self._positional[len(args) :] if name in kwargs]
        others = {name: value for name, value in kwargs.items() if name not in named}
        return (*args, *(kwargs[name] for name in named)), others


def _first_training_op(module: torch.nn.Module) -> str | None:
    """Returns the name of an op that eval mode would have changed, such as a dropout."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        if isinstance(node.target, OpOverload):
            names = (argument.name for argument in schema_of(node.target).arguments)
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            trains = given.get("training") or given.get("train") or given.get("dropout_p")
            if trains and given.get("p") != 0:
                return str(node.target)
    return None


def _read_copies_of_written_buffers(graph: fx.Graph, written: Collection[str]) -> None:
    """Keeps the old value of a buffer for the backward pass, where a functional graph writes it last."""
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        buffer = write.args[0]
        if buffer.op == "get_attr" and buffer.target in written and max(buffer.users) is write:
            with graph.inserting_after(buffer):
                old = graph.call_function(torch.ops.aten.clone.default, (buffer,))
            buffer.replace_all_uses_with(old, lambda user, kept=(old, write): user not in kept)


def _run_ops_in_their_modules(module: fx.GraphModule) -> None:
    """Has the flat graph call each op through the module, and from the line, that it came from.

    Plans, stages and recomputation go by the module that is running, and errors by the line.
    """
    for node in module.graph.nodes:
        if not isinstance(node.target, OpOverload):
            continue
        stack = list(node.meta.get("nn_module_stack", {}).values())
        path = stack[-1][0].partition("@")[0] if stack else ""
        owner = _submodule(module, path)
        node.args = (node.target, *_source_line(node), *node.args)
        node.target = call_from
        if owner is not module:
            owner.forward = call_from
            node.op = "call_module"
            node.target = path
    module.recompile()


def _source_line(node: fx.Node) -> tuple[str, int]:
    """Returns the innermost line outside torch that made an op, or else the innermost of all."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH)]
    file, line = (own or frames or [("<exported>", "1")])[-1]
    return file, int(line)


def _submodule(root: torch.nn.Module, path: str) -> torch.nn.Module:
    """Returns the module at `path`, made anew if it has no tensors, or `root` if there can be none."""
    module = root
    for name in path.split("."):
        if not name.replace("_", "a").isalnum():  # the path becomes a part of generated code
            return root
        if not hasattr(module, name):
            module.add_module(name, torch.nn.Module())
        module = getattr(module, name)
        if type(module) is not torch.nn.Module:
            return root
    return module


def call_from(op: Callable[..., Any], file: str, line: int, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `op` in a frame that says it is at that line, for origins and for tracebacks."""
    return _caller_at(file, line)(op, args, kwargs)


@cache
def _caller_at(file: str, line: int) -> Callable[..., Any]:
    one_line = lambda op, args, kwargs: op(*args, **kwargs)  # noqa: E731
    return FunctionType(one_line.__code__.replace(co_filename=file, co_firstlineno=line), {})
