"""Starting from recorded initializers gives eager construction's weights, and never holds them all."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import shardir
from benchmarks.startup import Memory, measure
from shardir import Mesh
from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.backend.random_streams import RandomStreams
from shardir.comm.simulation.simulator import Simulator
from tests.launcher import torchrun
from tests.parity import assert_close, seeded
from tests.zoo import ZOO

MESHES = [(Mesh(dp=3), 3), (Mesh(dp=2, tp=2), 1), (Mesh(tp=3), None), (Mesh(pp=2, dp=2), 3)]


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize(("mesh", "zero"), MESHES, ids=str)
@pytest.mark.parametrize("name", ZOO)
def test_lazy_weights_equal_eager_ones(name, mesh, zero):
    make_model, make_batch = ZOO[name]
    torch.manual_seed(0)
    with shardir.lazy_init():
        model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    step = shardir.parallelize(
        model, make_batch(), mesh, optimizer=optimizer, plan="megatron", zero=zero
    )
    assert_close(step.full_state_dict(), dict(seeded(make_model).state_dict()), rtol=0, atol=0)


class LiveBytes(TorchDispatchMode):
    """Follows the storages that ops return, and keeps the most bytes that were alive at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.sizes = {
            storage: size for storage, size in self.sizes.items() if not storage.expired()
        }
        if isinstance(result, torch.Tensor):
            self.sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def test_a_rank_holds_its_shards_and_at_most_two_full_tensors():
    with shardir.lazy_init():
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(16)))
    program = shardir.export(model, torch.ones(8, 64), Mesh(dp=8), zero=3)
    shardir.PassManager("auto-parallel").run(program)
    env = Env(torch.device("cpu"), {}, None, Simulator(program.mesh).comm(3), RandomStreams(0))
    rank = compile_rank(program.module, 3, env, "eager")
    with LiveBytes() as live:
        rank.startup()
    full = 64 * 64 * 4
    shards = sum(tensor.untyped_storage().nbytes() for tensor in env.state.values())
    assert shards == 16 * full // 8
    assert shards < live.peak <= shards + 2 * full


@pytest.mark.slow
@pytest.mark.parametrize("start", ["lazy", "given"])
def test_process_memory_stays_within_its_bound(start, tmp_path):
    torchrun("tests.test_startup", 2, start, tmp_path, timeout=900)
    for rank in range(2):
        memory = Memory(*json.loads((tmp_path / f"{rank}.json").read_text()))
        # A parameter has 2 bytes in bf16, and 4 each for its master weight and two moments.
        assert memory.shards == pytest.approx(14 * memory.parameters / 2, rel=0.01)
        assert memory.shards / 4 < memory.kept <= memory.peak
        if start == "lazy":
            assert memory.peak <= memory.shards + 2 * memory.largest_tensor
        else:
            assert memory.kept <= 1.05 * memory.shards


if __name__ == "__main__":
    start, folder = sys.argv[1:]
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(measure(start)))
