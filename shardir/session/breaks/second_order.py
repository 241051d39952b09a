"""A backward pass with `create_graph=True` through a part, which runs op by op for that."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from shardir.frontend.guards.template import Templates
from shardir.interop.private.tracing import mark_as_parameter, tables_of
from shardir.support.errors import ShardirError


def gradients_with_graph(
    module: torch.nn.Module,
    call: Callable[[], Any],
    inputs: Sequence[torch.Tensor],
    parameters: Sequence[torch.Tensor],
    seeds: Sequence[torch.Tensor | None],
) -> Sequence[torch.Tensor | None]:
    """Makes a part's `call` again, and returns the gradients of `inputs` and `parameters`.

    `seeds` has the gradient of each of its outputs, if any. No input may depend on another.
    """
    # The inputs may depend on the same parameters, and that path is another node's to follow.
    aliases = {id(each): each.view_as(each) for each in parameters}
    with _standing_in(module, aliases):
        result = call()
    templates = Templates()
    templates.dump(result, {}, lambda _: None)  # lists the outputs in the program's order
    if len(templates.computed) != len(seeds):
        raise cannot_repeat(module, "returns tensors that it has not computed")
    pairs = zip(templates.computed, seeds, strict=True)
    outputs, given = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    sources = [*inputs, *aliases.values()]
    return torch.autograd.grad(outputs, sources, given, create_graph=True, allow_unused=True)


def cannot_repeat(module: torch.nn.Module, deed: str) -> ShardirError:
    return ShardirError(
        f"create_graph=True needs to run a compiled {type(module).__name__} again op by op, but it "
        f"{deed}; call the model's submodules from the loop, where they run op by op at once"
    )


@contextmanager
def _standing_in(module: torch.nn.Module, aliases: Mapping[int, torch.Tensor]) -> Generator[None]:
    """Puts each alias wherever the module has the parameter with that `id`."""
    tables = [tables_of(each)[0] for each in module.modules()]
    places = [(table, key, own) for table in tables for key, own in table.items()]
    try:
        for table, key, own in places:
            if id(own) in aliases:
                mark_as_parameter(aliases[id(own)])
                table[key] = aliases[id(own)]
        yield
    finally:
        for table, key, own in places:
            table[key] = own
