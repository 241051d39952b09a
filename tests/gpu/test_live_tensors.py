"""Live tensors on a GPU: moving them to another device, their addresses, and the GPU's generator."""

import pytest
import torch

import shardir
from shardir import Mesh
from tests.gpu.hub_kernels import launch
from tests.parity import assert_close, seeded
from tests.test_live_identity import sgd
from tests.test_live_sequences import run_sequence
from tests.test_replayed_dropout import check_replays
from tests.twins import assert_as_eager, backward, mlp, rows, train

pytestmark = pytest.mark.gpu


def to_the_cpu_and_back(distribute):
    model = distribute(mlp())
    optimizer = sgd(model)
    train(model, optimizer)
    model.cpu()
    yield all(tensor.is_cpu and tensor.grad.is_cpu for tensor in model.parameters())
    yield from (torch.tensor(tensor.numpy()) for tensor in model.state_dict().values())
    yield (output := model(rows())).is_cpu
    yield output
    model[0].weight.data.mul_(0.5)
    model.cuda()
    yield all(tensor.is_cuda and tensor.grad.is_cuda for tensor in model.parameters())
    backward(model, 1)
    optimizer.step()
    yield from model.parameters()


def test_a_model_goes_to_the_cpu_and_back():
    assert_as_eager(to_the_cpu_and_back, device="cuda")


def test_a_weight_that_comes_back_is_split_at_once():
    model = shardir.distribute(mlp(), Mesh(dp=2), zero=3).cpu().cuda()
    assert model[0].weight.to_local().shape == (4, 6)


def test_a_step_takes_the_model_back_to_its_device():
    model, eager = seeded(mlp), seeded(mlp)
    step = shardir.parallelize(
        model, rows(), Mesh(dp=2), optimizer=sgd(model), loss=lambda m, x: m(x).square().mean()
    )
    for each in (model.cpu(), eager):
        each[0].weight.data.mul_(0.5)
    assert_close(step(rows()), train(eager, sgd(eager)))
    assert model[0].weight.is_cuda
    assert_close(model[0].weight.full_tensor(), eager[0].weight)


def test_a_kernel_gets_the_gpus_memory():
    weight = shardir.distribute(mlp(), Mesh(dp=2), zero=3)[0].weight.detach()
    launch("a kernel", weight, weight[3], weight * 2)
    exported = torch.from_dlpack(weight.__dlpack__(stream=-1))
    exported[7] = 3
    assert exported.is_cuda
    assert weight.full_tensor()[7].tolist() == [3] * 6
    with pytest.raises(TypeError, match="cuda"):
        weight.numpy()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight)


def test_finding_tied_weights_gathers_nothing():
    from safetensors.torch import _find_shared_tensors

    model = mlp()
    model.twin = model[0].weight
    state = shardir.distribute(model, Mesh(dp=2), zero=3).state_dict()
    before = torch.cuda.memory_allocated()
    addresses = {tensor.untyped_storage().data_ptr() for tensor in state.values()}
    assert len(addresses) == len(state) - 1
    assert torch.cuda.memory_allocated() == before
    assert {"twin", "0.weight"} in _find_shared_tensors(state)


def test_restoring_the_gpus_generator_repeats_dropout():
    check_replays("cuda", Mesh(dp=2))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_sequence(seed):
    run_sequence(seed, "cuda")
