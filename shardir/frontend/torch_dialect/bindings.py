"""Sets up torch-mlir's Python bindings, and reads the tensor types of the `torch` dialect."""

import re
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect

from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.frontend.torch_dialect.open_dims import OPEN
from shardir.support.errors import ShardirError

mlir: Any = ir
"""MLIR's bindings, with no types for the checker to follow."""


_TENSOR = re.compile(r"!torch\.vtensor<\[([\d,?]*)\],([\w<>]+)>")


def make_context() -> Any:
    """Returns an MLIR context that knows the `torch` dialect."""
    context = mlir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    return context


def parse_type(text: str) -> Tensor | None:
    """Returns the shape and dtype in a type such as `!torch.vtensor<[?,8],f32>`.

    A `?` becomes `OPEN`. Returns None for a type that is no tensor's.
    """
    if not text.startswith(("!torch.vtensor", "!torch.tensor")):
        return None
    match = _TENSOR.fullmatch(text)
    if match is None or match[2] == "unk":
        raise ShardirError(
            f"the type {text} is not supported; tensors need value semantics, a rank and a dtype"
        )
    shape = tuple(OPEN if size == "?" else int(size) for size in match[1].split(",") if size)
    dtype = match[2].replace("si", "i")
    # Making the IR's type checks the dtype and the sizes. It has no open ones, so 1 stands in.
    checked = tensor_type(tuple(1 if size == OPEN else size for size in shape), dtype)
    return tensor_of(checked)._replace(shape=shape)
