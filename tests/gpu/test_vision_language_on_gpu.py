"""A vision-language model that takes two steps keeps its memory limit, by the allocator's count."""

import gc
from functools import partial

import pytest
import torch

import shardir
from shardir import Mesh
from shardir.backend.kernels.attention.tiled import TILE_SIZES
from shardir.comm.in_step.checksums import Checksum
from tests.launcher import on_ranks
from tests.parity import adamw, assert_close, eager_step, seeded
from tests.vision_language import qwen, qwen_batch

pytestmark = [pytest.mark.gpu, pytest.mark.emulated_gpu, pytest.mark.slow]

make_model = partial(qwen, 4)
COUNTS = [(4, 4, 4, 4), (0, 0, 0, 0), (4, 3, 4, 1), (4, 4, 4, 4)]


def batches():
    return [seeded(partial(qwen_batch, counts, 40), turn) for turn, counts in enumerate(COUNTS)]


def trained(mesh, **options):
    """Returns each step's loss, and the most bytes that any rank has held, the first step included."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = shardir.distribute(seeded(make_model), mesh, device="cuda", **options)
    optimizer = adamw(model)
    losses = []
    for batch in batches():
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach().cpu())
    peaks = [None] * 2
    torch.distributed.all_gather_object(peaks, torch.cuda.max_memory_allocated() - before)
    return losses, max(peaks)


def within_a_limit(rank, mesh, options):
    # The limit leaves out workspaces of a fixed size, which would dwarf so small a model.
    TILE_SIZES["cuda"] = 64
    torch.cuda.set_device(rank % torch.cuda.device_count())
    Checksum(torch.ones(1, device="cuda"))  # which makes its table
    expected = list(map(eager_step(make_model, adamw), batches()))
    _, free = trained(mesh, **options)
    limit = int(0.6 * free)
    losses, peak = trained(mesh, memory_limit=limit, **options)
    print(f"{free=} {limit=} {peak=}")
    assert peak <= limit
    assert_close(losses, expected)


@pytest.mark.parametrize(
    ("mesh", "options"), [(Mesh(dp=2), {}), (Mesh(tp=2), {"plan": "megatron"})], ids=["dp", "tp"]
)
def test_qwen_keeps_a_memory_limit_on_two_processes(mesh, options):
    print(on_ranks(within_a_limit, mesh, options).output)
