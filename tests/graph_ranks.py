"""Runs the standalone graphs of all ranks in one process, with the collectives written out."""

from collections import Counter, defaultdict
from functools import reduce

import torch
from torch import fx

from shardir import ir
from shardir.backend.collectives import shards
from shardir.dialects.module import entry_of

COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def rank_inputs(program, graph, leaves, states):
    """Returns a graph's arguments, from the whole batch and the rank's shards of the state."""
    rank = graph.meta["rank"]
    layouts = [
        ir.layout_of(arg).at_examples for arg in entry_of(program.module).args[: len(leaves)]
    ]
    batch = [shards.cut(leaf, layout, rank) for leaf, layout in zip(leaves, layouts, strict=True)]
    numbers = [each["default"] for each in graph.meta["hyperparameters"]]
    scalars = [torch.tensor(number, dtype=torch.float64) for number in numbers]
    return [
        each.contiguous() for each in (*batch, *scalars, *map(states.get, graph.meta["states"]))
    ]


def run_together(graphs, inputs, seed=0):
    """Returns each graph's results. Each rank has its own generator, with the same seed."""
    mail = defaultdict(dict)
    running = {rank: _run(graphs[rank], inputs[rank], mail) for rank in range(len(graphs))}
    generators = dict.fromkeys(running, torch.manual_seed(seed).get_state())
    results = {}
    for _ in range(1000):
        for rank in running.keys() - results.keys():
            torch.set_rng_state(generators[rank])
            try:
                next(running[rank])
            except StopIteration as end:
                results[rank] = end.value
            generators[rank] = torch.get_rng_state()
    assert results.keys() == running.keys(), "the ranks hung"
    return [results[rank] for rank in running]


def _run(graph, inputs, mail):
    """Runs one graph, and yields while it waits for other ranks."""
    rank = graph.meta["rank"]
    interpreter = fx.Interpreter(graph)
    interpreter.args_iter = iter(inputs)
    counts = Counter()
    for node in graph.graph.nodes:
        args, _ = interpreter.fetch_args_kwargs_from_env(node)
        if getattr(node.target, "namespace", None) != "_c10d_functional":
            value = interpreter.run_node(node)
        elif (name := node.target.__name__.partition(".")[0]) != "wait_tensor":
            ranks = graph.meta["groups"][args[-1]]
            ends = {"isend": (rank, args[1]), "irecv": (args[1], rank)}
            channel = ("message", ends[name]) if name in ends else (name, ranks)
            counts[channel] += 1
            box = mail[channel, counts[channel]]
            box[rank] = args
            value = name, ends.get(name, ranks), box
        else:
            name, ranks, box = args[0]
            while len(box) < len(ranks):
                yield
            value = _result(name, [box[each] for each in ranks], ranks.index(rank))
        interpreter.env[node] = value
    return value


def _result(name, calls, index):
    tensors = [call[0] for call in calls]
    if name == "all_to_all_single":
        return torch.cat([call[0].split(call[2])[index] for call in calls])
    assert len({tensor.shape for tensor in tensors}) == 1
    if name == "all_gather_into_tensor":
        return torch.cat(tensors)
    if name in ("broadcast", "isend", "irecv"):
        return tensors[calls[0][1] if name == "broadcast" else 0].clone()
    total = reduce(COMBINE[calls[0][1]], tensors)
    return total if name == "all_reduce" else total.view(len(calls), -1)[index].clone()
