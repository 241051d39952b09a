"""What a loop may read and write between its calls. Each function takes the scene, and draws its own details."""

import copy

import torch
from torch import nn

from tests.random_loops.knobs import FIXED_UNTIL_BACKWARD


def read_weight(scene):
    weight = scene.parameter()
    scene.see(weight.norm(), weight.data[0], weight.detach().flatten()[-1].item())


def scale_data(scene):
    scene.parameter().data *= scene.factor()


def assign_data(scene):
    weight = scene.parameter()
    weight.data = weight.data + scene.factor() / 10


def assign_ordinary_data(scene):
    weight = scene.parameter()
    weight.data = torch.full(weight.shape, scene.factor() / 10, device=scene.device)


@torch.no_grad()
def write_a_slice(scene):
    scene.parameter()[1:3] = scene.factor() / 10


@torch.no_grad()
def add_noise(scene):
    weight = scene.parameter()
    weight.add_(torch.randn(weight.shape).to(scene.device), alpha=0.01)


@torch.no_grad()
def average_the_models(scene):
    for target, source in zip(
        scene.models[0].up.parameters(), scene.models[-1].up.parameters(), strict=True
    ):
        target.lerp_(source, 0.25)


def keep_an_alias(scene):
    scene.aliases.append(scene.parameter().detach()[1:])


def write_an_alias(scene):
    scene.rng.choice(scene.aliases).clamp_(-0.2, 0.2)


def write_a_buffer(scene):
    scene.model().shift[0] += scene.factor()


def assign_a_buffer(scene):
    scene.model().shift = torch.tensor([0, scene.factor(), 0], device=scene.device)


def turn_the_knob(scene):
    scene.knob.write(scene.factor())


def turn_a_restorable_knob(scene):
    if scene.setup.knob not in FIXED_UNTIL_BACKWARD:
        turn_the_knob(scene)


def switch_mode(scene):
    model = scene.model()
    model.train(not model.training)


def freeze_or_thaw(scene):
    layer = scene.model().up
    layer.requires_grad_(not layer.weight.requires_grad)


def hook_a_layer(scene):
    factor = scene.factor()
    scene.handles.append(
        scene.model().trunk.register_forward_hook(lambda module, args, output: output * factor)
    )


def hook_a_gradient(scene):
    factor = scene.factor()
    if (weight := scene.parameter()).requires_grad:
        scene.handles.append(weight.register_hook(lambda gradient: gradient * factor))


def remove_a_hook(scene):
    if scene.handles:
        scene.handles.pop().remove()


def change_the_rate(scene):
    scene.rng.choice(scene.optimizers).param_groups[0]["lr"] *= scene.factor()


def scale_optimizer_state(scene):
    for state in scene.rng.choice(scene.optimizers).state.get(scene.parameter(), {}).values():
        if state.ndim:
            scene.see(state.mul_(scene.factor()))


def seed(scene):
    torch.manual_seed(scene.rng.randrange(1000))


def copy_a_layer(scene):
    copied = copy.deepcopy(scene.model().up)
    copied.weight.data.zero_()
    scene.see(copied.bias)


def tie_the_heads(scene):
    """The second model's own weight stays behind in its optimizer."""
    scene.models[-1].down.weight = scene.models[0].down.weight


def replace_a_layer(scene):
    index = scene.index()
    layer = scene.models[index].down = nn.Linear(10, 3).to(scene.device)
    scene.optimizer_of(index).add_param_group({"params": layer.parameters()})


def load_the_other_model(scene):
    scene.models[0].load_state_dict(scene.models[-1].state_dict())


def flatten_and_restore(scene):
    parameters = list(scene.model().up.parameters())
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(parameters).detach() * 0.9, parameters
    )


def evaluate(scene):
    index = scene.index()
    model = scene.models[index]
    batch = scene.batch()
    if scene.draw is None:  # a step's evaluation, unlike eager's, leaves generators as they were
        was_training = model.training
        with torch.no_grad():
            scene.see(
                (
                    scene.steps[index].evaluate(batch)
                    if scene.steps[index]
                    else model.eval()(*batch)
                )["logits"]
            )
        model.train(was_training)


def read_gradient(scene):
    scene.see(scene.parameter().grad)


def scale_gradient(scene):
    if (weight := scene.parameter()).grad is not None:
        weight.grad.data.mul_(scene.factor())


def assign_gradient(scene):
    weight = scene.parameter()
    weight.grad = (
        None if weight.grad is None else weight.grad.clamp(-0.05, 0.05) + 0.1 * weight.detach()
    )


def assign_ordinary_gradient(scene):
    weight = scene.parameter()
    weight.grad = torch.full(weight.shape, 0.01, device=scene.device)


def drop_gradient(scene):
    scene.parameter().grad = None


def clip_gradients(scene):
    scene.see(nn.utils.clip_grad_norm_(scene.model().parameters(), 0.1))


def hook_an_accumulation(scene):
    def halve(weight):
        scene.hook_calls.append(None)
        weight.grad /= 2

    if (weight := scene.parameter()).requires_grad:
        scene.handles.append(weight.register_post_accumulate_grad_hook(halve))


def start_a_new_optimizer(scene):
    index = scene.rng.randrange(len(scene.optimizers))
    owners = scene.models if scene.setup.shares_optimizer else [scene.models[index]]
    scene.optimizers[index] = scene.setup.make_optimizer(owners)


def keep_a_gradient(scene):
    if (gradient := scene.parameter().grad) is not None:
        scene.aliases.append(gradient)


def read_values_or_stop(scene):
    model = scene.model()
    model.reads_values = not model.reads_values


def move_away_and_back(scene):
    scene.model().cpu().to(scene.device)


ANYWHERE = [
    read_weight,
    scale_data,
    assign_data,
    assign_ordinary_data,
    write_a_slice,
    add_noise,
    average_the_models,
    keep_an_alias,
    write_an_alias,
    write_a_buffer,
    assign_a_buffer,
    *[turn_the_knob] * 4,
    switch_mode,
    freeze_or_thaw,
    hook_a_layer,
    hook_a_gradient,
    remove_a_hook,
    change_the_rate,
    scale_optimizer_state,
    seed,
    copy_a_layer,
    load_the_other_model,
    flatten_and_restore,
    evaluate,
]
ON_GRADIENTS = [
    read_gradient,
    scale_gradient,
    assign_gradient,
    assign_ordinary_gradient,
    drop_gradient,
    clip_gradients,
    keep_a_gradient,
    scale_data,
    assign_data,
]
IN_OWN_LOOP = [
    *ANYWHERE,
    hook_an_accumulation,
    read_values_or_stop,
    move_away_and_back,
    start_a_new_optimizer,
]
RESHAPING = [tie_the_heads, replace_a_layer]
"""After these, the models no longer match an earlier checkpoint, or new ones."""
BEFORE_BACKWARD = [
    read_weight,
    read_gradient,
    turn_a_restorable_knob,
    switch_mode,
    seed,
    write_a_buffer,
]
"""These leave a pending backward pass as it is."""
