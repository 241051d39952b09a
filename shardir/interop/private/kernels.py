"""The private torch APIs that the back end uses."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false

from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch._ops import OpOverload as Overload
from torch.fx.experimental.proxy_tensor import make_fx

__all__ = ["Overload"]

fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_
foreach_add_ = torch._foreach_add_
foreach_div_ = torch._foreach_div_
foreach_norm = torch._foreach_norm


def schema_of(overload: Overload) -> torch.FunctionSchema:
    return overload._schema


def has_kernel(overload: Overload) -> bool:
    """Returns whether the dispatcher has the op. `torch.ops` lists TorchScript's builtins too."""
    return torch._C._dispatch_has_kernel(overload.name())


def binding_of(name: str) -> Callable[..., Any] | None:
    """Returns the generated Python function of an ATen op, if it has one.

    A call of that takes half as long as one through `torch.ops`.
    """
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)


def zero_all(tensors: list[torch.Tensor]) -> None:
    """Fills the tensors with zeros, on CUDA in one launch."""
    torch._foreach_zero_(tensors)


def without_autograd() -> AbstractContextManager[Any]:
    """Skips autograd's bookkeeping as inference mode does, but makes ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextmanager
def with_autograd() -> Generator[None]:
    """Undoes `without_autograd` and `no_grad`, for a kernel that differentiates another.

    The backward pass stays on this thread.
    """
    keys = torch.DispatchKey.AutogradFunctionality, torch.DispatchKey.ADInplaceOrView
    with ExitStack() as stack:
        for key in keys:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def trace(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """Returns the graph of the ATen ops that `function` runs on tensors like `inputs`."""
    return _functional_graph(function, [x.detach() for x in inputs], "fake")


def _functional_graph(
    function: Callable[..., Any], inputs: Sequence[Any], mode: Literal["fake", "symbolic"]
) -> torch.fx.GraphModule:
    """Traces `function` to a graph that is right whatever strides its ops give their results.

    Inductor traces the graph again with its decompositions, whose results may have other strides.
    A `reshape` that was traced as a `view` could then fail, so it becomes a `reshape` again. That
    may copy, which is safe only once no op writes in place.
    """
    functional = torch.func.functionalize(function)
    traced = make_fx(lambda *arguments: functional(*arguments), tracing_mode=mode)(*inputs)
    for node in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    traced.recompile()
    return traced


def inductor_compile(
    graph: torch.fx.GraphModule, inputs: Sequence[torch.Tensor]
) -> Callable[..., Any]:
    """Compiles a graph with Inductor alone. A static graph does not need Dynamo's guards."""
    from torch._inductor import standalone_compile

    options = {"config_patches": {"size_asserts": False}}
    return standalone_compile(
        graph, [x.detach() for x in inputs], dynamic_shapes="from_example_inputs", options=options
    )


class SymbolicTrace:
    """A function that Inductor compiles for many sizes, with torch's own symbols.

    The function takes `numbers`, and then tensors. Describe each tensor with `add_tensor`, then
    `trace` and `compile`. The object can then be called for all numbers that it `accepts`.
    """

    def __init__(self, examples: Sequence[int]) -> None:
        from torch._dynamo.source import ConstantSource
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        self._shapes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self.numbers: list[Any] = []
        """A symbol for each example. Torch takes an example of 0 or 1 as a constant."""
        for index, example in enumerate(examples):
            source = ConstantSource(f"size{index}")
            symbol = self._shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
            self.numbers.append(self._shapes.create_symintnode(symbol, hint=example, source=source))
        self._tensors: list[torch.Tensor] = []

    def add_tensor(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> None:
        with self._mode:
            self._tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))

    def trace(self, function: Callable[..., Any]) -> Hashable:
        """Traces the function, and returns a key that is equal for traces which can share code."""
        self._graph = _functional_graph(function, [*self.numbers, *self._tensors], "symbolic")
        tensors = ((x.shape, x.stride(), x.dtype, x.device) for x in self._tensors)
        return self._graph.code, repr([self.numbers, *tensors])

    def compile(self) -> "SymbolicTrace":
        from torch._guards import TracingContext, tracing
        from torch._inductor import standalone_compile

        inputs = [*self.numbers, *self._tensors]
        options = {"config_patches": {"size_asserts": False}}
        with tracing(TracingContext(self._mode)):
            self._code = standalone_compile(
                self._graph, inputs, dynamic_shapes="from_tracing_context", options=options
            )
        self._guards = self._shapes.produce_guards_expression(self.numbers)
        return self

    def accepts(self, numbers: Sequence[int]) -> bool:
        """Returns whether the compiled code is right for these numbers."""
        if self._guards is None:
            return True
        return self._shapes.evaluate_guards_expression(self._guards, numbers)

    def __call__(self, *arguments: Any) -> Any:
        return self._code(*arguments)
