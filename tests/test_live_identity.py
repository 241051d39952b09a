"""A tensor that becomes live keeps its gradient, hooks, class, aliases and version counter."""

import copy
import ctypes
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import shardir
from shardir import Mesh, ShardirError
from tests.loops import Net, Run, batch, plain
from tests.models import llama
from tests.parity import assert_close, seeded
from tests.twins import assert_as_eager, backward, mlp, rows, train
from tests.zoo import text


def sgd(*modules):
    return torch.optim.SGD(nn.ModuleList(modules).parameters(), lr=0.1, momentum=0.9)


def data_is_assigned_before_the_update(distribute):
    model = distribute(mlp())
    optimizer = sgd(model)
    for turn in range(2):
        optimizer.zero_grad()
        backward(model, turn)
        model[0].weight.data *= 0.99
        model[0].bias.data = model[0].bias.data + 0.1
        model[3].weight.data = torch.full((4, 8), 0.1)
        model[3].bias.grad.data = torch.ones(4)
        model.to("cpu")
        optimizer.step()
    yield from model.parameters()


def converted_with_gradients(distribute):
    model = distribute(mlp())
    backward(model)
    model.double()
    model(rows(1).double()).sum().backward()
    sgd(model).step()
    yield from model.parameters()


def hooks_of_each_kind(distribute):
    model, seen = mlp(), []
    weight = model[0].weight
    weight.register_hook(lambda gradient: gradient * 2)
    removable = weight.register_post_accumulate_grad_hook(
        lambda tensor: seen.append(tensor.grad.norm())
    )
    node = torch.autograd.graph.get_gradient_edge(model[0].bias).node
    node.register_prehook(lambda gradients: (gradients[0] * 3,))
    node.register_hook(lambda *_: seen.append(model[0].bias.grad.sum()))
    torch.autograd.graph.register_multi_grad_hook(
        list(model[3].parameters()), lambda both: seen.append(both[0].sum())
    )
    distribute(model)
    for turn in range(3):
        backward(model, turn)
        weight.data = weight.data * 0.5
        if turn == 1:
            removable.remove()
    yield len(seen)
    yield from sorted(map(float, seen))
    yield weight.grad


def optimizers_that_step_in_hooks(distribute):
    model = mlp()
    for parameter in model.parameters():
        optimizer = torch.optim.AdamW([parameter], lr=0.1, eps=1e-3)
        parameter.register_post_accumulate_grad_hook(
            lambda _, own=optimizer: own.step() or own.zero_grad()
        )
    distribute(model)
    yield from (backward(model, turn) for turn in range(3))
    yield from model.parameters()


def sharpness_aware_steps(distribute):
    model = distribute(mlp())
    optimizer = sgd(model)
    for turn in range(2):
        backward(model, turn)
        kept = [parameter.data.clone() for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data + 0.5 * parameter.grad
        backward(model, turn)
        for parameter, old in zip(model.parameters(), kept, strict=True):
            parameter.data = old
        optimizer.step()
        optimizer.zero_grad()
    yield from model.parameters()


class AssigningSgd(torch.optim.SGD):
    """It makes each weight contiguous as the 8-bit optimizers do, and then assigns the update."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data.contiguous()
            parameter.grad = parameter.grad.contiguous()
            parameter.data = parameter.data - 0.1 * parameter.grad


def an_optimizer_assigns_data(distribute):
    model = distribute(mlp())
    optimizer = AssigningSgd(model.parameters())
    yield from (train(model, optimizer, turn) for turn in range(3))
    yield from model.parameters()


def gradients_and_graphs_from_before(distribute):
    model = mlp()
    backward(model)
    penalty = model[0].weight.square().sum()
    distribute(model)
    (penalty + model(rows(1)).sum()).backward()
    yield from (parameter.grad for parameter in model.parameters())


def aliases_from_before(distribute):
    model = mlp()
    state, data, row = model.state_dict(), model[0].weight.data, model[0].weight.detach()[2, 1:]
    transposed = model[3].weight.t()
    optimizer = sgd(distribute(model))
    transposed.sum().backward()
    yield model[3].weight.grad
    train(model, optimizer)
    data.clamp_(-0.2, 0.2)
    row.zero_()
    yield train(model, optimizer, 1)
    yield from (*state.values(), data, row, *model.parameters())


def assigned_tensors_stay_aliases(distribute):
    model = distribute(mlp())
    optimizer, whole, parts = sgd(model), torch.full((8, 6), 0.1), torch.ones(2, 4)
    kept = parts[1].detach()
    model[0].weight.data, model[3].bias.data = whole, kept
    whole.mul_(2)
    kept.mul_(0.5)
    del parts
    yield train(model, optimizer)
    yield from (whole, kept)


def assigned_to_an_ordinary_tensor(distribute):
    model, other = distribute(mlp()), nn.Linear(6, 8)
    other.weight.data = model[0].weight.data
    other.weight.data.mul_(2)
    yield train(model, sgd(model))
    yield other.weight


def a_flat_vector_is_written(distribute):
    model = distribute(mlp())
    vector = torch.linspace(-1, 1, len(parameters_to_vector(model.parameters())))
    vector_to_parameters(vector, model.parameters())
    for _ in range(3):
        yield model(rows())
        vector.mul_(0.5)


def resized_with_a_new_optimizer(distribute):
    model = distribute(mlp())
    discarded = torch.optim.AdamW(model.parameters(), eps=1e-3)
    train(model, discarded)
    for parameter in model[3].parameters():
        parameter.data, parameter.grad = torch.cat([parameter.data, parameter.data[:2]]), None
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3)
    yield from (train(model, optimizer, turn) for turn in range(2))
    yield from model.parameters()


def a_shared_trunk(distribute, make_optimizers=lambda *models: [sgd(*models)]):
    trunk = mlp()
    actor, critic = (distribute(nn.Sequential(trunk, nn.Linear(4, width))) for width in (3, 1))
    optimizers = make_optimizers(actor, critic)
    for turn in range(3):
        (actor(rows(turn)).square().mean() + critic(rows(turn)).square().mean()).backward()
        yield trunk[0].bias.grad
        for optimizer in optimizers:
            optimizer.step()
        nn.ModuleList([actor, critic]).zero_grad()
    yield from (*actor.parameters(), *critic.parameters())


def a_shared_trunk_with_an_optimizer_each(distribute):
    return a_shared_trunk(distribute, lambda *models: list(map(sgd, models)))


def a_shared_trunk_with_another_optimizer(distribute):
    return a_shared_trunk(
        distribute,
        lambda *models: [torch.optim.RMSprop(nn.ModuleList(models).parameters(), eps=0.1)],
    )


def a_frozen_weight_that_backward_does_not_need(distribute):
    model = mlp()
    model[0].requires_grad_(False)
    loss = distribute(model)(rows()).square().mean()
    model[0].weight.mul_(2)
    loss.backward()
    yield model[3].weight.grad


def a_kernel_writes_through_an_address(distribute):
    model = distribute(mlp())
    optimizer, weight = sgd(model), model[0].weight
    for turn in range(2):
        ctypes.c_float.from_address(weight[5].data_ptr()).value += 1
        yield train(model, optimizer, turn)
    np.from_dlpack(weight.detach())[7] = 3
    yield weight


LOOPS = [
    data_is_assigned_before_the_update,
    converted_with_gradients,
    hooks_of_each_kind,
    optimizers_that_step_in_hooks,
    sharpness_aware_steps,
    an_optimizer_assigns_data,
    gradients_and_graphs_from_before,
    aliases_from_before,
    assigned_tensors_stay_aliases,
    assigned_to_an_ordinary_tensor,
    a_flat_vector_is_written,
    resized_with_a_new_optimizer,
    a_shared_trunk,
    a_shared_trunk_with_an_optimizer_each,
    a_shared_trunk_with_another_optimizer,
    a_frozen_weight_that_backward_does_not_need,
    a_kernel_writes_through_an_address,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_loop_gives_eagers_values(loop):
    assert_as_eager(loop)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [an_optimizer_assigns_data, sharpness_aware_steps, a_shared_trunk])
def test_the_loop_gives_them_where_each_rank_updates_a_part(loop):
    assert_as_eager(loop, zero=1)


def test_aliases_and_versions_follow_a_compiled_step():
    run = Run(seeded(Net), Mesh(dp=2), zero=3)
    state, eager = run.model.state_dict(), Run(seeded(Net))
    for each in (run, eager):
        each.start()
        penalty = each.model.up.weight.square().sum()
        each.train()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            penalty.backward()
    assert_close(state["up.weight"].full_tensor(), eager.model.up.weight)
    assert state["up.weight"].to_local().shape == (5, 6)


def references_into(optimizer, weight):
    """Returns a function that reads the weight's state, by each way to hold on to it."""
    entries = optimizer.state[weight]
    tensors = list(entries.values())
    aliases = [tensor.detach() for tensor in tensors]
    second_rows = [tensor[1] for tensor in tensors if tensor.ndim]
    return lambda: [*entries.values(), *tensors, *aliases, *second_rows]


OPTIMIZERS = [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, torch.optim.RMSprop]


@pytest.mark.parametrize("make", OPTIMIZERS, ids=["SGD", "AdamW", "RMSprop"])
def test_optimizer_state_from_before_follows_an_own_loop(make):
    def loop(distribute):
        model = mlp()
        optimizer = make(model.parameters(), lr=0.01)
        train(model, optimizer)
        read = references_into(optimizer, model[0].weight)
        distribute(model)
        for turn in (1, 2):
            train(model, optimizer, turn)
            yield from read()
            read()[-1].mul_(2)
        train(model, optimizer, 3)
        yield from model.parameters()

    assert_as_eager(loop)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs):
        return self.layers(inputs).square().mean()


@pytest.mark.parametrize("make", OPTIMIZERS, ids=["SGD", "AdamW", "RMSprop"])
def test_optimizer_state_from_before_follows_a_compiled_step(make):
    def run(is_sharded):
        model = seeded(Regression)
        optimizer = make(model.parameters(), lr=0.01)
        train(model.layers, optimizer)
        read = references_into(optimizer, model.layers[0].weight)
        if is_sharded:
            shardir.parallelize(model, rows(), Mesh(dp=2), optimizer=optimizer, zero=3)(rows(1))
        else:
            train(model.layers, optimizer, 1)
        return list(map(plain, read()))

    assert_close(run(is_sharded=True), run(is_sharded=False))


def test_a_flat_buffer_of_optimizer_state_is_refused_at_its_use():
    model, flat = mlp(), torch.zeros(20)
    optimizer = sgd(model)
    optimizer.state[model[0].bias]["momentum_buffer"] = flat[:8]
    train(shardir.distribute(model, Mesh(dp=2), zero=3), optimizer)
    with pytest.raises(ShardirError, match="cannot follow"):
        flat.norm()


def test_the_state_dict_of_a_lazy_model_follows_it():
    with shardir.lazy_init():
        model = mlp()
    state = model.state_dict()
    train(shardir.distribute(model, Mesh(dp=2), zero=3), sgd(model))
    assert_close(state["0.weight"].full_tensor(), model[0].weight.full_tensor())


def test_a_tensor_that_cannot_follow_is_refused_at_its_use():
    model = mlp()
    vector = parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(vector, model.parameters())
    shardir.distribute(model, Mesh(dp=2), zero=3)
    assert_close(vector[:6], model[0].weight.full_tensor()[0])
    train(model, sgd(model))
    with pytest.raises(ShardirError, match=r"test_live_identity\.py.*cannot follow"):
        vector.norm()


def test_a_numpy_array_of_a_weight_is_refused_but_a_copy_is_not():
    first, second = mlp(), mlp()
    kept = {
        "copy": first[0].weight.detach().numpy().copy(),
        "view": second[0].weight.detach().numpy()[1:],
    }
    expected = second[0].weight[1:].tolist()
    shardir.distribute(first, Mesh(dp=2))
    with pytest.raises(ShardirError, match=r"NumPy array of shape \[7, 6\]"):
        shardir.distribute(second, Mesh(dp=2))
    assert kept["view"].tolist() == expected


def test_a_buffer_in_a_parameters_memory_is_refused():
    model = mlp()
    model.register_buffer("row", model[0].weight.data[1])
    with pytest.raises(ShardirError, match="a parameter and a buffer that share memory"):
        shardir.distribute(model, Mesh(dp=2))


def write_a_frozen_weight(model):
    model[3].weight.mul_(2)


def replace_a_weight_and_call_again(model):
    model[3].weight.data = model[3].weight.data * 2
    model(rows())


@pytest.mark.parametrize("change", [write_a_frozen_weight, replace_a_weight_and_call_again])
def test_a_weight_that_backward_needs_cannot_change_before_it(change):
    model = mlp()
    model[3].requires_grad_(change is not write_a_frozen_weight)
    loss = shardir.distribute(model, Mesh(dp=2))(rows()).sum()
    change(model)
    with pytest.raises(ShardirError, match=r"'3\.weight' has changed since the forward pass"):
        loss.backward()


def test_an_optimizer_from_before_a_resize_is_refused_at_its_step():
    model = shardir.distribute(nn.Linear(6, 4, bias=False), Mesh(dp=2))
    train(model, optimizer := sgd(model))
    model.weight.data = torch.ones(5, 6)
    with pytest.raises(ShardirError, match=r"has the shape \[4, 6\], but should have \[5, 6\]"):
        train(model, optimizer)


class Tagged(nn.Parameter):
    def label(self):
        return f"{self.tag} {self.ndim}"


def test_a_subclass_and_attributes_survive():
    model = mlp()
    model[0].weight = Tagged(model[0].weight.data)
    model[0].weight.tag = model[0].bias.tag = "decayed"
    train(shardir.distribute(model, Mesh(dp=2), zero=3), sgd(model))
    for each in (model.double(), copy.deepcopy(model)):
        assert isinstance(each[0].weight, Tagged)
        assert (each[0].weight.label(), each[0].bias.tag) == ("decayed 2", "decayed")
    assert pickle.loads(pickle.dumps(model))[0].weight.tag == "decayed"


class ReadsItsWeight(nn.Linear):
    def forward(self, x):
        self.bias.calls = getattr(self.bias, "calls", 0) + 1
        factor = getattr(self.weight, "factor", 1) * (
            len(self.weight.label()) if isinstance(self.weight, Tagged) else 1
        )
        return super().forward(x) * factor


def test_the_forward_pass_sees_a_weights_class_and_attributes(caplog):
    def loop(distribute):
        model = ReadsItsWeight(6, 4)
        model.weight = Tagged(model.weight.data)
        model.weight.tag, model.weight.factor = "tag", 2
        distribute(model)
        for model.weight.factor in (2, 2, 3):
            yield model(rows())
        yield model.bias.calls

    assert_as_eager(loop)
    assert "op by op" not in caplog.text


def test_a_subclass_that_changes_ops_is_refused():
    class Doubling(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result * 2 if function is nn.functional.linear else result

    model = mlp()
    model[0].weight = Doubling(model[0].weight.data)
    with pytest.raises(ShardirError, match=r"'0\.weight' is a Doubling, whose __torch_function__"):
        shardir.distribute(model, Mesh(dp=2))


def test_a_saved_model_needs_only_its_own_classes():
    model = shardir.distribute(seeded(mlp), Mesh(dp=2), zero=3)
    for each in (model, copy.deepcopy(model)):
        torch.save(each, file := io.BytesIO())
        with torch.serialization.safe_globals([type(module) for module in model.modules()]):
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_close(loaded(rows()), seeded(mlp)(rows()))
        assert vars(loaded).keys() == vars(mlp()).keys()


def test_safetensors_saves_a_model_with_tied_weights(tmp_path):
    from safetensors.torch import load_file, save_model

    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight = model[0].weight
    expected = {name: tensor.clone() for name, tensor in model.named_parameters()}
    save_model(shardir.distribute(model, Mesh(dp=2), zero=3), tmp_path / "model")
    assert_close(load_file(tmp_path / "model"), expected)


def clip_by_hand(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.clamp_(-1, 1)


@pytest.mark.parametrize(
    "clip", [lambda parameters: nn.utils.clip_grad_norm_(parameters, 1.0), clip_by_hand]
)
def test_clipping_that_is_left_in_the_loop_is_refused(clip):
    run = Run(Net(), Mesh(dp=2))
    run.model(*batch(0)).backward()
    run.start()
    run.train()
    before = run.step.full_state_dict()
    run.optimizer.step()
    run.optimizer.zero_grad()
    assert_close(run.step.full_state_dict(), before)
    with pytest.raises(
        ShardirError, match=r"test_live_identity\.py.*pass clip_grad_norm= to parallelize"
    ):
        clip(run.model.parameters())
        run.optimizer.step()


@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.slow), True])
def test_token_embeddings_are_resized_after_a_step(tied):
    def loop(distribute):
        model = distribute(llama(num_hidden_layers=1, tied=tied))
        for size in (None, model.config.vocab_size + 4):
            seeded(lambda size=size: model.resize_token_embeddings(size, mean_resizing=False))
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
            loss = model(**seeded(text)).loss
            yield loss.item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            del loss  # in eager PyTorch its graph would keep the old shape
        yield from model.parameters()

    assert_as_eager(loop)
