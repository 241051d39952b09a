"""Checking a plan against eager PyTorch, in the simulator."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardir.api.model import weights_of
from shardir.api.step import Step
from shardir.dialects.dist.mesh import Mesh
from shardir.errors import ShardirError
from shardir.frontend.export import export
from shardir.frontend.options import takes_options
from shardir.frontend.tracing.lazy import materialize
from shardir.frontend.tracing.trace import Loss
from shardir.interop import trees
from shardir.runtime.distributed.simulator import Simulator
from shardir.testing.probes import Difference, difference, locate

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Checked:
    """What a check that passed has compared."""

    steps: int
    values: int
    closest_call: float
    """The largest difference, as a fraction of its tolerance."""

    def __str__(self) -> str:
        return (
            f"{self.values} values over {self.steps} steps match eager PyTorch; "
            f"the largest difference is {self.closest_call:.0%} of its tolerance"
        )


@takes_options
def check(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    steps: int = 2,
    rtol: float = 2e-4,
    atol: float = 1e-6,
    backend: str = "eager",
    device: object = None,
    timeout: object = None,
    **options: Any,
) -> Checked:
    """Simulates `parallelize(model, batch, mesh, optimizer=optimizer, **options)` beside eager PyTorch on the CPU.

    Raises a `ShardirError` that names the first value that differs, with its source line. It works on copies, in at
    least fp32 and with `rng="exact"`, so that neither rounding nor dropout can hide a fault or fake one. It ignores
    `device` and `timeout`, and takes them only so that the keywords of `parallelize` can be passed on as they are.
    """
    if not isinstance(model, torch.nn.Module) or type(steps) is not int or steps < 1:
        raise ShardirError("expected check(torch.nn.Module, batch, shardir.Mesh), with at least one step")
    options |= {"precision": None, "master_grad": False, "rng": "exact", "loss": loss}
    tensors, tree = trees.flatten(batch)
    batch = trees.unflatten(tree, map(_widened, tensors))
    with torch.random.fork_rng(devices=[]):
        eager, traced = _Eager(model, optimizer, options), _Eager(model, optimizer, options)
        program = export(traced.model, batch, mesh, optimizer=traced.optimizer, **options)
        weights = weights_of(traced.model, program.module)
        step = Step._on(Simulator(program.mesh), program.clone(), weights, traced.optimizer, backend)
        found: list[Difference] = []
        for turn in range(steps):
            seed = torch.get_rng_state()
            found += _compare_step(step, eager, batch, weights, rtol, atol)
            if wrong := next((d for d in found if d.ratio > 1), None):
                torch.set_rng_state(seed)
                cause = locate(program, weights, batch, partial(eager.forward, batch), rtol)
                message = f"in step {turn + 1}, {wrong.name} differs from eager PyTorch: {wrong.detail}"
                raise ShardirError(f"{cause.message}. So {message}", cause.where) if cause else ShardirError(message)
    return Checked(steps, len(found), max((d.ratio for d in found), default=0.0))


class _Eager:
    """Copies of a model and its optimizer, and the one-device step on them."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, options: Mapping[str, Any]) -> None:
        self.loss, self.clip = options.get("loss"), options.get("clip_grad_norm")
        self.model, self.optimizer = copy.deepcopy((model, optimizer), _real_copies(model))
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
            loss = output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)
            self.model.zero_grad()
            loss.backward()
        trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        norm = None if self.clip is None else torch.nn.utils.clip_grad_norm_(trained, self.clip)
        self.optimizer.step()
        return loss.detach().reshape(()), norm


def _compare_step(step: Step, eager: _Eager, batch: Any, start: Tensors, rtol: float, atol: float) -> list[Difference]:
    """Both sides then go back to the weights at the `start`, so that such large updates never add up."""
    seed = torch.get_rng_state()
    output = step(batch)
    torch.set_rng_state(seed)
    expected, norm = eager.step(batch)
    found = list(_compare_outputs("the loss" if eager.optimizer else "the output", output, expected, rtol, atol))
    if norm is not None and step.grad_norm is not None:
        found.append(difference("the gradient norm", step.grad_norm, norm, rtol, atol))
    live = dict(eager.model.named_parameters(remove_duplicate=False))
    live |= dict(eager.model.named_buffers(remove_duplicate=False))
    found += _compare_updates(step.full_state_dict(), {name: live[name] for name in start}, start, rtol, atol)
    step.load_state_dict(start)
    for name, tensor in start.items():
        live[name].detach().copy_(tensor.detach())
    return found


def _compare_outputs(name: str, actual: Any, expected: Any, rtol: float, atol: float) -> Iterator[Difference]:
    (tensors, _), (references, tree) = trees.flatten(actual, lossy=True), trees.flatten(expected, lossy=True)
    for path, tensor, reference in zip(trees.paths(tree), tensors, references, strict=True):
        yield difference(name + "".join(f"[{key!r}]" for key in path), tensor, reference, rtol, atol)


def _compare_updates(
    actual: Tensors, expected: Tensors, start: Tensors, rtol: float, atol: float
) -> Iterator[Difference]:
    floats = {name: old.detach() for name, old in start.items() if old.is_floating_point() and old.numel()}
    largest = max((_magnitude(expected[name].detach() - old) for name, old in floats.items()), default=0.0)
    for name in start:
        if (old := floats.get(name)) is None:
            yield difference(repr(name), actual[name], expected[name], rtol, atol)
            continue
        # A gradient that cancels to zero keeps the noise of its terms, and the weight itself is rounded.
        noise = 0.05 * rtol * largest + 2 * torch.finfo(old.dtype).eps * _magnitude(old)
        yield difference(
            f"the update of {name!r}", actual[name] - old, expected[name].detach() - old, rtol, atol + noise
        )


def _magnitude(tensor: torch.Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _real_copies(model: torch.nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy` with a real, wide copy of each of the model's tensors."""
    tensors = [*model.parameters(), *model.buffers()]
    memo = {}
    for tensor, real in zip(tensors, materialize(tensors), strict=True):
        if real.is_meta:
            raise ShardirError("the model is on the meta device; check it before parallelize takes its weights")
        real = _widened(real).clone()
        memo[id(tensor)] = (
            torch.nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else real
        )
    return memo


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype)
