"""A simulated step beside eager PyTorch, both on copies of a model in one floating-point type."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from shardir.api.step import Step
from shardir.comm.simulation.simulator import Simulator
from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.export import export_first_step
from shardir.frontend.tracing.lazy import materialize
from shardir.interop import trees
from shardir.interop.private.tracing import ordinary
from shardir.session.traces.source import weights_of
from shardir.support.errors import ShardirError
from shardir.testing.probes import Difference, difference, locate

Tensors = Mapping[str, torch.Tensor]


class Setup(NamedTuple):
    """The arguments of `check`."""

    model: torch.nn.Module
    batch: Any
    mesh: Mesh
    optimizer: torch.optim.Optimizer | None
    options: Mapping[str, Any]
    backend: str
    steps: int
    rtol: float
    atol: float


class Output(NamedTuple):
    name: str
    actual: torch.Tensor
    expected: torch.Tensor


class EagerComparison:
    """Runs up to the first step in which a value differs, which is then its `mismatch`. Floats are at least `dtype`."""

    def __init__(self, setup: Setup, dtype: torch.dtype) -> None:
        self.setup = setup
        self.differences: list[Difference] = []
        self.outputs: list[Output] = []
        self.mismatch: Difference | None = None
        self._steps = 0
        self._batch = trees.map_tensors(setup.batch, lambda _, tensor: _widened(tensor, dtype))
        with torch.random.fork_rng(devices=[]):
            self._eager, traced = (
                _Eager(setup.model, setup.optimizer, setup.options, dtype) for _ in range(2)
            )
            self._program = export_first_step(
                traced.model, self._batch, setup.mesh, optimizer=traced.optimizer, **setup.options
            )
            self._start = weights_of(traced.model, self._program.module)
            step = Step._on(
                Simulator(setup.mesh),
                self._program.clone(),
                self._start,
                traced.optimizer,
                setup.backend,
            )
            while self._steps < setup.steps and self.mismatch is None:
                self._steps, self._seed = self._steps + 1, torch.get_rng_state()
                self._compare_step(step)
                self.mismatch = next((found for found in self.differences if found.ratio > 1), None)

    def error(self) -> ShardirError:
        """Describes the mismatch, with the first value inside the step that is wrong if it can find one."""
        assert self.mismatch is not None
        message = f"in step {self._steps}, {self.mismatch.name} differs from eager PyTorch: {self.mismatch.detail}"
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._seed)
            forward = partial(self._eager.forward, self._batch)
            cause = locate(self._program, self._start, self._batch, forward, self.setup.rtol)
        return (
            ShardirError(f"{cause.message}. So {message}", cause.where)
            if cause
            else ShardirError(message)
        )

    def _compare_step(self, step: Step) -> None:
        eager, rtol, atol = self._eager, self.setup.rtol, self.setup.atol
        actual = step(self._batch)
        torch.set_rng_state(self._seed)
        expected, norm = eager.step(self._batch)
        outputs = list(
            _named_outputs("the loss" if eager.optimizer else "the output", actual, expected)
        )
        self.outputs += outputs
        self.differences += [difference(*output, rtol, atol) for output in outputs]
        if norm is not None and step.grad_norm is not None:
            self.differences.append(
                difference("the gradient norm", step.grad_norm, norm, rtol, atol)
            )
        live = dict(eager.model.named_parameters(remove_duplicate=False))
        live |= dict(eager.model.named_buffers(remove_duplicate=False))
        self.differences += _compare_updates(step.full_state_dict(), live, self._start, rtol, atol)
        # Both go back to the start, so that such large updates never add up.
        step.load_state_dict(self._start)
        for name, tensor in self._start.items():
            live[name].detach().copy_(tensor.detach())


class _Eager:
    """Copies of a model and its optimizer, and the one-device step on them."""

    def __init__(
        self, model: torch.nn.Module, optimizer: Any, options: Mapping[str, Any], dtype: torch.dtype
    ) -> None:
        self.loss, self.clip = options.get("loss"), options.get("clip_grad_norm")
        self.model, self.optimizer = copy.deepcopy((model, optimizer), _real_copies(model, dtype))
        # Then an update is about as large as its gradient. Adam would otherwise hide its scale, and blow up noise.
        for group in getattr(self.optimizer, "param_groups", ()):
            group |= {"lr": 1.0} | ({"eps": 1.0} if "eps" in group else {})
        getattr(self.optimizer, "state", {}).clear()

    def forward(self, batch: Any) -> Any:
        tensors, tree = trees.flatten(batch)
        batch = trees.unflatten(tree, (tensor.clone() for tensor in tensors))
        return self.loss(self.model, batch) if self.loss else trees.call(self.model, batch)

    def step(self, batch: Any) -> tuple[Any, torch.Tensor | None]:
        with torch.set_grad_enabled(self.optimizer is not None):
            output = self.forward(batch)
            if self.optimizer is None:
                return output, None
            loss = (
                output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)
            )
            self.model.zero_grad()
            loss.backward()
        trained = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        norm = None if self.clip is None else torch.nn.utils.clip_grad_norm_(trained, self.clip)
        self.optimizer.step()
        return loss.detach().reshape(()), norm


def _named_outputs(name: str, actual: Any, expected: Any) -> Iterator[Output]:
    (tensors, _), (references, tree) = (
        trees.flatten(actual, lossy=True),
        trees.flatten(expected, lossy=True),
    )
    for path, tensor, reference in zip(trees.paths(tree), tensors, references, strict=True):
        yield Output(name + "".join(f"[{key!r}]" for key in path), tensor, reference)


def _compare_updates(
    actual: Tensors, expected: Tensors, start: Tensors, rtol: float, atol: float
) -> Iterator[Difference]:
    floats = {
        name: old.detach() for name, old in start.items() if old.is_floating_point() and old.numel()
    }
    largest = max(
        (magnitude(expected[name].detach() - old) for name, old in floats.items()), default=0.0
    )
    for name in start:
        if (old := floats.get(name)) is None:
            yield difference(repr(name), actual[name], expected[name], rtol, atol)
            continue
        # A gradient that cancels to zero keeps the noise of its terms, and the weight itself is rounded.
        noise = 0.05 * rtol * largest + 2 * torch.finfo(old.dtype).eps * magnitude(old)
        yield difference(
            f"the update of {name!r}",
            actual[name] - old,
            expected[name].detach() - old,
            rtol,
            atol + noise,
        )


def magnitude(tensor: torch.Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _real_copies(model: torch.nn.Module, dtype: torch.dtype) -> dict[int, Any]:
    """A memo for `deepcopy` with a real, wide copy of each of the model's tensors."""
    tensors = [*model.parameters(), *model.buffers()]
    memo = {}
    for tensor, real in zip(tensors, materialize(tensors), strict=True):
        if real.is_meta:
            raise ShardirError(
                "the model is on the meta device; build it with real weights, or under lazy_init"
            )
        real = _widened(real, dtype).clone()
        memo[id(tensor)] = (
            torch.nn.Parameter(real, tensor.requires_grad)
            if isinstance(tensor, torch.nn.Parameter)
            else real
        )
    return memo


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return ordinary(tensor).to(
        torch.promote_types(tensor.dtype, dtype) if is_float else tensor.dtype
    )
