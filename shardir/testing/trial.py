"""A simulated step beside eager PyTorch, on copies of a model in one floating-point type."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from shardir.api.step import Step
from shardir.comm.simulation.simulator import Simulator
from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.export import export_first_step
from shardir.frontend.tracing.lazy import materialize
from shardir.frontend.tracing.model_tensors import attributes_of, tensors_in
from shardir.interop import trees
from shardir.interop.private.subclasses import as_instance_of, rewrapped, users_class
from shardir.interop.private.tracing import ordinary
from shardir.ir.program import Program
from shardir.session.steps.program_steps import ProgramSteps
from shardir.session.traces.source import weights_of
from shardir.support.errors import ShardirError
from shardir.testing.deviations import Deviation, compare_updates, deviation
from shardir.testing.probes import locate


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
    program: Program | None = None
    """What is to run in place of the model's own export."""


class Output(NamedTuple):
    """One tensor that the simulated step returned, with eager PyTorch's."""

    name: str
    actual: torch.Tensor
    expected: torch.Tensor


class ParityTrial:
    """Runs both sides, up to the first step in which a value differs, and holds what was compared.

    That value is `mismatch`, which is None if all steps agree. Floats are widened to `dtype`.
    """

    def __init__(self, setup: Setup, dtype: torch.dtype) -> None:
        self.setup = setup
        self.deviations: list[Deviation] = []
        self.outputs: list[Output] = []
        self.mismatch: Deviation | None = None
        self._steps = 0
        self._batch = trees.map_tensors(setup.batch, lambda _, tensor: _widened(tensor, dtype))
        with torch.random.fork_rng(devices=[]):
            self._eager = _ModelCopy(setup, dtype)
            traced = _ModelCopy(setup, dtype)
            self._program = setup.program or export_first_step(
                traced.model, self._batch, setup.mesh, optimizer=traced.optimizer, **setup.options
            )
            self._start = weights_of(traced.model, self._program.module)
            module = self._program.clone().module
            world = Simulator(setup.mesh)
            step = Step(ProgramSteps(module, world, self._start, traced.optimizer, setup.backend))
            while self._steps < setup.steps and self.mismatch is None:
                self._steps += 1
                self._seed = torch.get_rng_state()
                self._compare_step(step)
                self.mismatch = next((each for each in self.deviations if each.is_too_large), None)

    def describe_mismatch(self) -> str:
        assert self.mismatch is not None
        name, _, detail = self.mismatch
        return f"in step {self._steps}, {name} differs from eager PyTorch: {detail}"

    def error(self) -> ShardirError:
        """Returns the mismatch as an error, with the first wrong value inside the step if found."""
        message = self.describe_mismatch()
        if self.setup.program:  # it may be compiled, and then has lost the model's own values
            return ShardirError(message)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._seed)
            forward = partial(self._eager.forward, self._batch)
            cause = locate(self._program, self._start, self._batch, forward, self.setup.rtol)
        if cause is None:
            return ShardirError(message)
        return ShardirError(f"{cause.message}. So {message}", cause.where)

    def _compare_step(self, step: Step) -> None:
        """Runs one step on both sides, and compares the outputs, the norm and the updates."""
        eager = self._eager
        tolerances = (self.setup.rtol, self.setup.atol)
        actual = step(self._batch)
        torch.set_rng_state(self._seed)
        expected, norm = eager.step(self._batch)

        what = "the loss" if eager.optimizer else "the output"
        outputs = list(_named_outputs(what, actual, expected))
        self.outputs += outputs
        self.deviations += [deviation(*output, *tolerances) for output in outputs]
        if norm is not None and step.grad_norm is not None:
            found = deviation("the gradient norm", step.grad_norm, norm, *tolerances)
            self.deviations.append(found)
        state = weights_of(eager.model, self._program.module)
        self.deviations += compare_updates(step.full_state_dict(), state, self._start, *tolerances)

        # Both go back to the start, so that updates with a learning rate of 1 never add up.
        step.load_state_dict(self._start)
        for name, tensor in self._start.items():
            state[name].detach().copy_(tensor.detach())


class _ModelCopy:
    """Copies of the user's model and optimizer, and the one-device step on them."""

    def __init__(self, setup: Setup, dtype: torch.dtype) -> None:
        self.loss = setup.options.get("loss")
        self.clip = setup.options.get("clip_grad_norm")
        memo = _real_copies(setup.model, dtype)
        self.model, self.optimizer = copy.deepcopy((setup.model, setup.optimizer), memo)
        # With these, an update is about as large as its gradient. Adam would otherwise hide the
        # gradient's scale, and blow up its noise.
        for group in getattr(self.optimizer, "param_groups", ()):
            group["lr"] = 1.0
            if "eps" in group:
                group["eps"] = 1.0
        getattr(self.optimizer, "state", {}).clear()

    def forward(self, batch: Any) -> Any:
        """Returns the output or the loss for a copy of `batch`, which the model may write to."""
        tensors, tree = trees.flatten(batch)
        batch = trees.unflatten(tree, (tensor.clone() for tensor in tensors))
        return self.loss(self.model, batch) if self.loss else trees.call(self.model, batch)

    def step(self, batch: Any) -> tuple[Any, torch.Tensor | None]:
        """Returns the loss and the gradient norm, or without an optimizer the output and None."""
        with torch.set_grad_enabled(self.optimizer is not None):
            output = self.forward(batch)
            if self.optimizer is None:
                return output, None
            loss = _loss_in(output)
            self.model.zero_grad()
            loss.backward()
        groups = self.optimizer.param_groups
        trained = [parameter for group in groups for parameter in group["params"]]
        norm = None if self.clip is None else torch.nn.utils.clip_grad_norm_(trained, self.clip)
        self.optimizer.step()
        return loss.detach().reshape(()), norm


def _loss_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output["loss"]
    return getattr(output, "loss", output)


def _named_outputs(name: str, actual: Any, expected: Any) -> Iterator[Output]:
    """Yields the pairs of tensors in two outputs, with names such as "the output['logits']"."""
    tensors, _ = trees.flatten(actual, lossy=True)
    references, tree = trees.flatten(expected, lossy=True)
    for path, tensor, reference in zip(trees.paths(tree), tensors, references, strict=True):
        yield Output(name + "".join(f"[{key!r}]" for key in path), tensor, reference)


def _real_copies(model: torch.nn.Module, dtype: torch.dtype) -> dict[int, Any]:
    """Returns a memo for `deepcopy`, with a real, wide copy of each of the model's tensors."""
    states = tensors_in(model)
    memo = {}
    for state, real in zip(states, materialize([each.tensor for each in states]), strict=True):
        tensor = state.tensor
        if real.is_meta:
            raise ShardirError(
                "the model is on the meta device; build it with real weights, or under lazy_init"
            )
        real = (ordinary(real) if state.part else _widened(real, dtype)).clone()
        if tensor is state.weight:
            real = as_instance_of(users_class(type(tensor)) or torch.Tensor, real, False)
        elif isinstance(tensor, torch.nn.Parameter):
            real = torch.nn.Parameter(real, tensor.requires_grad)
        memo[id(tensor)] = real
    _copy_quantized([state.weight for state in states if state.part], memo)
    return memo


def _copy_quantized(weights: Sequence[Any], memo: dict[int, Any]) -> None:
    """Puts the copies of quantized weights together in `memo`, which has those of their parts."""
    distinct = {id(weight): weight for weight in weights}
    with_attributes = [weight for key, weight in distinct.items() if key in memo]
    for key in distinct.keys() - memo.keys():
        wrapper = rewrapped(distinct[key], lambda part: memo[id(part)])
        memo[key] = torch.nn.Parameter(wrapper, requires_grad=False)
    for weight in with_attributes:
        vars(memo[id(weight)]).update(copy.deepcopy(attributes_of(weight), memo))


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns an ordinary tensor, at least as wide as `dtype` if it has floats of over 8 bits."""
    can_widen = tensor.is_floating_point() and tensor.element_size() > 1
    wide = torch.promote_types(tensor.dtype, dtype) if can_widen else tensor.dtype
    return ordinary(tensor).to(wide)
