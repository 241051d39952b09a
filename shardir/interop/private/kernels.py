"""The private torch APIs that the back end uses."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._ops import OpOverload as Overload
from torch.fx.experimental.proxy_tensor import make_fx

__all__ = ["Overload"]

fused_adam_, fused_adamw_, fused_sgd_ = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
foreach_add_, foreach_div_ = torch._foreach_add_, torch._foreach_div_


def schema_of(overload: Overload) -> torch.FunctionSchema:
    return overload._schema


def has_kernel(overload: Overload) -> bool:
    """False for TorchScript's builtins, which `torch.ops` lists too."""
    return torch._C._dispatch_has_kernel(overload.name())


def binding_of(name: str) -> Callable[..., Any] | None:
    """The generated Python function of an ATen op. A call takes half as long as one through `torch.ops`."""
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)


def zero_all(tensors: list[torch.Tensor]) -> None:
    """In one launch on CUDA."""
    torch._foreach_zero_(tensors)


def without_autograd() -> AbstractContextManager[Any]:
    """Skips autograd's bookkeeping as inference mode does, but makes ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def trace(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    return make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*(x.detach() for x in inputs))


def inductor_compile(graph: torch.fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """Without Dynamo, whose guards a static graph does not need."""
    from torch._inductor import standalone_compile

    options = {"config_patches": {"size_asserts": False}}
    return standalone_compile(
        graph, [x.detach() for x in inputs], dynamic_shapes="from_example_inputs", options=options
    )
