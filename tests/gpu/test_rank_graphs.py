"""A rank's standalone graph on a GPU."""

import pytest

from shardir import Mesh
from shardir.interop import trees
from tests.graph_ranks import rank_inputs
from tests.parity import adamw, assert_close, eager_step, seeded
from tests.test_rank_graphs import compiled, tiny

pytestmark = pytest.mark.gpu


def test_a_graph_runs_on_the_device_that_it_was_made_for():
    make_model, make_batch = tiny(masked=True)
    program, (state,) = compiled(make_model, make_batch, Mesh(dp=1), adamw)
    batch = seeded(make_batch)
    graph = program.graph(device="cuda")
    inputs = rank_inputs(program, graph, trees.flatten(batch)[0], state)
    results = graph(*(tensor.cuda() for tensor in inputs))
    assert all(result.is_cuda for result in results)
    assert_close(results[0], eager_step(make_model, adamw)(batch))
