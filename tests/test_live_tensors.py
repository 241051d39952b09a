"""Ops on a sharded model's tensors give the one-device values."""

import copy
import io
import pickle

import pytest
import torch

import shardir
from shardir import Mesh, ShardirError
from shardir.comm.simulation.simulator import Simulator
from tests.launcher import on_ranks
from tests.loops import PLAN, Net, adam, batch, plain
from tests.models import llama
from tests.parity import assert_close, seeded
from tests.zoo import text

PLACEMENTS = [dict(mesh=Mesh(dp=2, tp=2), zero=3, plan=PLAN), dict(mesh=Mesh(dp=3, pp=2), zero=1)]


def sharded(**options):
    model = seeded(Net)
    return model, shardir.parallelize(model, batch(0), optimizer=adam(model), **options)


@pytest.fixture(scope="module", params=PLACEMENTS, ids=["tp", "pp"])
def pair(request):
    model, step = sharded(**request.param)
    return model, seeded(Net), step


def assign(target, index, value):
    target[index] = value


READS = [
    lambda m: m.up.weight.norm(),
    lambda m: m.up.weight.std(1) + m.up.bias,
    lambda m: m.down.weight @ m.up.weight,
    lambda m: m.up.weight.t()[1:4, ::3].flatten(),
    lambda m: m.up.weight[m.up.weight > 0.2],
    lambda m: m.up.weight.half().abs().max(0).indices,
    lambda m: torch.cat([parameter.view(-1) for parameter in m.parameters()]),
    lambda m: torch.linalg.svdvals(m.up.weight),
    lambda m: torch.histc(m.down.weight, 4),
    lambda m: torch.stack(torch._foreach_norm(list(m.parameters()), torch.inf)),
    lambda m: torch.nn.utils.get_total_norm(m.parameters(), 3),
    lambda m: torch.tensor(
        [m.up.weight[3, 2].item(), *m.down.bias.tolist(), *m.up.weight.numpy(force=True)[0]]
    ),
    lambda m: torch.ones(10, 6).add_(m.up.weight),
    lambda m: torch.tensor(
        [torch.equal(m.up.weight, m.up.weight + 0), torch.allclose(m.up.bias, m.norm.bias)]
    ),
    lambda m: m.down(m.up(batch(1)[0])),
]

WRITES = [
    lambda m: m.up.weight.mul_(m.up.bias[:, None]),
    lambda m: m.up.weight.t()[2].fill_(1),
    lambda m: assign(m.down.weight, m.down.weight < 0, 0.5),
    lambda m: assign(m.up.weight, [1, 7], torch.arange(6.0)),
    lambda m: m.up.weight.view(-1)[5:40].neg_(),
    lambda m: torch.mul(m.up.bias, m.norm.weight, out=m.norm.bias),
    lambda m: torch.nn.init.orthogonal_(m.down.weight),
    lambda m: m.up.weight.add_(torch.randn_like(m.up.weight)),
    lambda m: m.up.weight.renorm_(2, 0, 0.5),
    lambda m: torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(m.parameters()) * 2, m.parameters()
    ),
]


@pytest.mark.parametrize("index", range(len(READS)))
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_read_gives_the_one_device_value(pair, index, mode):
    with mode():
        assert_close(*(plain(READS[index](model)) for model in pair[:2]))


@pytest.mark.parametrize("index", range(len(WRITES)))
def test_a_write_reaches_the_state(pair, index):
    with torch.no_grad():
        for model in pair[:2]:
            seeded(lambda model=model: WRITES[index](model))
    assert_close(pair[2].full_state_dict(), dict(pair[1].state_dict()))


def test_pointwise_ops_on_like_layouts_do_not_communicate(monkeypatch):
    model, _ = sharded(**PLACEMENTS[0])
    average = copy.deepcopy(model)
    for method in ("run", "whole"):
        monkeypatch.setattr(Simulator, method, None)
    with torch.no_grad():
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
        result = (model.up.weight * 2 - average.up.weight).relu()
    assert 4 * result.to_local(rank=3).numel() == result.numel()


def test_a_write_keeps_the_masters_digits():
    model, step = sharded(mesh=Mesh(dp=2), zero=1, precision="bf16")
    model.up.weight.data.add_(1e-5)
    expected = seeded(Net).up.weight + 1e-5
    assert torch.equal(plain(model.up.weight), expected) and isinstance(
        model.up.weight, torch.nn.Parameter
    )
    assert torch.equal(step.local_state()["up.weight"], expected.bfloat16())


def test_saved_tensors_are_ordinary():
    model, _ = sharded(**PLACEMENTS[0])
    torch.save(model.state_dict(), buffer := io.BytesIO())
    assert_close(dict(torch.load(io.BytesIO(buffer.getvalue()))), dict(seeded(Net).state_dict()))
    assert type(pickle.loads(pickle.dumps(model)).up.weight) is torch.nn.Parameter


def test_a_model_can_be_parallelized_again():
    model, first = sharded(**PLACEMENTS[0])
    second, eager = shardir.parallelize(model, batch(0), Mesh(dp=2)), seeded(Net)
    for step in (second, first):
        assert_close(step(batch(1)), eager(*batch(1)))
    assert_close(second(batch(1)), first.evaluate(batch(1)))


def own_saving(folder, mesh):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = seeded(lambda: llama(num_hidden_layers=1))
    step = shardir.parallelize(model, seeded(text), mesh, optimizer=adam(model), zero=3)
    step(seeded(text))
    model.save_pretrained(folder / "whole")
    assert_close(
        dict(type(model).from_pretrained(folder / "whole").state_dict()), step.full_state_dict()
    )
    tuned = get_peft_model(seeded(lambda: llama(num_hidden_layers=1)), LoraConfig(r=2))
    step = shardir.parallelize(tuned, seeded(text), mesh, optimizer=adam(tuned), zero=3)
    step(seeded(text))
    tuned.save_pretrained(folder / "adapter")
    loaded = PeftModel.from_pretrained(
        seeded(lambda: llama(num_hidden_layers=1)), folder / "adapter"
    )
    assert_close(dict(loaded.state_dict()), step.full_state_dict())


def test_a_models_own_save_pretrained_works(tmp_path):
    own_saving(tmp_path, Mesh(dp=2))


def on_two_processes(rank, folder):
    (model, step), eager = sharded(mesh=Mesh(dp=2), zero=3), seeded(Net)
    with torch.no_grad():
        for read in READS:
            assert_close(plain(read(model)), read(eager))
        for write in WRITES:
            seeded(lambda write=write: write(model), seed=rank)
            seeded(lambda write=write: write(eager))
    assert_close(step.full_state_dict(), dict(eager.state_dict()))
    own_saving(folder, Mesh(dp=2))
    with pytest.raises(ShardirError, match=r"rank 0 is in .*'up\.weight'.*rank 1 .*step 1"):
        step(batch(0)) if rank else model.up.weight.norm()


def test_on_real_processes(tmp_path):
    on_ranks(on_two_processes, tmp_path)
