"""Runs a rank's CUDA graph on fake tensors, which need no GPU.

No number is computed. It shows that each kernel accepts its arguments, and gives what the program says it does.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shardir.backend.comm.interface import Comm, done
from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.backend.lowering.auxiliary import stays_between_kernels
from shardir.backend.lowering.emitter import Emitter
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.mesh import grid
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import functions_of, mesh_of, states_of
from shardir.interop.dtypes import DTYPES

CUDA = torch.device("cuda", 0)


class Run(NamedTuple):
    kernels: set[str]
    results: list[torch.Tensor]


class SilentGroup:
    """Moves no data, as there is none."""

    pack_limit = 8 << 20

    def __init__(self, ranks):
        self.ranks = ranks

    def all_reduce(self, *_):
        return done

    broadcast = all_gather = reduce_scatter = all_to_all = all_reduce


class SilentComm(Comm):
    def group(self, mesh, axes):
        return SilentGroup(tuple(sorted(mesh.rank_at(mesh.coords(self.rank) | peer) for peer in grid(axes))))

    def send(self, tensor, peer):
        pass

    def recv(self, tensor, peer):
        return done


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.names.add(kernel.overloadpacket.__name__)
        if kernel is torch.ops.aten._fused_sgd_.default:  # it has no fake kernel
            return None
        outs = [kwargs[argument.name] for argument in kernel._schema.arguments if argument.is_out]
        if outs:
            return outs[0] if kernel._schema.returns else None
        return kernel(*args, **(kwargs or {}))


class WithoutDeviceGuards(TorchFunctionMode):
    """A few methods select the device first, which a build without CUDA refuses even for fake tensors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            result = function(*tree_map_only(torch.Tensor, lambda x: _on("cpu", x), args))
            return None if result is None else _on(args[0].device, result)
        guarded = {torch.Tensor.copy_: torch.ops.aten.copy_, torch.Tensor.contiguous: torch.ops.aten.contiguous}
        return guarded.get(function, function)(*args, **(kwargs or {}))


def _on(device, x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


@contextmanager
def checking_results():
    """Makes each op that has a rule compare its results with their types. The back end itself checks the others."""
    emit = Emitter.emit

    def emit_checked(e, op):
        emit(e, op)
        for result in op.results if isinstance(op, AtenOp) and not isinstance(op, CallOp) else ():
            if not (tensor_of(result).dtype in ("f16", "bf16") and stays_between_kernels(result, e.module)):
                e.call(partial(_check, f"result {result.index} of {op.name}", tensor_of(result)), result)

    with patch.object(Emitter, "emit", emit_checked):
        yield


def _check(what, expected, tensor):
    found, wanted = (tuple(tensor.shape), tensor.dtype), (expected.shape, DTYPES[expected.dtype])
    assert found == wanted, f"{what} is {found}, not {wanted}"


def run_on_fake_cuda(module, rank=0):
    """One step of a compiled program."""
    env, coords = Env(CUDA, comm=SilentComm(rank)), mesh_of(module).coords(rank)

    entry = functions_of(module).get("step") or functions_of(module)["main"]

    def shard(type_):
        return torch.empty(layout_of(type_).held_shape(coords), dtype=DTYPES[tensor_of(type_).dtype], device=CUDA)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.cuda, "is_available", lambda: False))
        with checking_results():
            compiled = compile_rank(module, rank, env)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        env.state |= {name: shard(state.type) for name, state in states_of(module).items()}
        inputs = [shard(argument) for argument in entry.args if is_tensor(argument)]
        inputs += [hyperparameter.default for hyperparameter in convention_of(module).hyperparameters]
        stack.enter_context(WithoutDeviceGuards())
        kernels = stack.enter_context(Kernels())
        return Run(kernels.names, compiled.step(*inputs))
