"""The programs of one step, one for each batch shape and mode, all on the same state."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

from shardir.api.compiler import Compiled, compile_later
from shardir.api.function_key import function_key
from shardir.api.model import SourceModel
from shardir.backend.env import Env
from shardir.backend.random_streams import RandomStreams
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.module import mesh_of
from shardir.errors import ShardirError
from shardir.runtime.distributed.agreement import together
from shardir.runtime.executable import Executable
from shardir.runtime.signature import describe


class ProgramCache:
    def __init__(self, compiled: Compiled, first: Executable, backend: str, source: SourceModel | None) -> None:
        self.first, self.source = first, source
        self._compiled, self._backend = compiled, backend
        self._known: dict[tuple[bool, Hashable], list[Executable]] = {(False, function_key(None)): [first]}

    def find(self, batch: Any, evaluate: bool, fn: Callable[..., Any] | None = None) -> tuple[Executable, list[Any]]:
        """The program for a batch, compiled if it is new, and the batch's values in the order of its arguments."""
        if self.source is None and evaluate and fn is None and not convention_of(self._compiled.module).training:
            evaluate = False
        key = evaluate, function_key(fn)
        for known in self._known.get(key, ()):
            if (leaves := known.signature.leaves(batch)) is not None and known.signature.fits(leaves):
                return known, leaves
        executable = self._compile(batch, evaluate, fn)
        if (leaves := executable.signature.leaves(batch)) is None:
            raise ShardirError(f"the batch {describe(batch)} is not equal to itself; replace its NaN by a tensor")
        self._known.setdefault(key, []).append(executable)
        return executable, leaves

    def close(self) -> None:
        for executables in self._known.values():
            for executable in executables:
                executable.close()

    def _compile(self, batch: Any, evaluate: bool, fn: Callable[..., Any] | None) -> Executable:
        source, world = self.source, self.first.world
        if source is None:
            wanted = "evaluate needs the model in eval mode" if evaluate else f"the batch is {describe(batch)}"
            raise ShardirError(
                f"{wanted}, but a program has one mode and one shape, and this one takes {self.first.signature}; "
                "use parallelize, which keeps the model, or export another program"
            )
        mesh = mesh_of(self._compiled.module)
        mesh = mesh.with_axes(axis for axis in mesh.axes if axis.name != MICROBATCH_AXIS)
        module, _ = together(world.all_gather_object, lambda: source.export(batch, mesh, evaluate, fn))
        shared = compile_later(module, world, self._compiled, source.buffers)
        envs = {rank: _sharing(env, shared, evaluate) for rank, env in self.first.envs.items()}
        executable = Executable(module, world, envs, self._backend)
        executable.start()
        return executable


def _sharing(env: Env, names: Collection[str], evaluate: bool) -> Env:
    """Evaluation has a random state of its own, so that it leaves the course of training as it is."""
    state = {name: shard for name, shard in env.state.items() if name in names}
    return replace(env, state=state, given=None, rng=RandomStreams(env.rng.seed + 1) if evaluate else env.rng)
