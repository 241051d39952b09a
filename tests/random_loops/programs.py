"""The steps of a random program, and the comparison of its two runs."""

import random
import warnings

import torch
from torch.nn import functional

from shardir import ShardirWarning
from tests.parity import assert_close
from tests.random_loops import changes
from tests.random_loops.scene import Scene, loss_of
from tests.random_loops.setups import SIMULATED, Setup

STEPS = 4


def do(scene, actions, most=1, least=0):
    for action in scene.rng.choices(actions, k=scene.rng.randint(least, most)):
        scene.script.append(action.__name__)
        action(scene)


def models_own_loss(scene):
    return loss_of(scene.model(), scene.batch())


def loss_outside(scene):
    x, y = scene.batch()
    model = scene.model()
    return (
        functional.cross_entropy(model(x, y)["logits"] / 2, y)
        + 0.01 * model.down.weight.square().sum()
    )


def loss_of_all_models(scene):
    batch = scene.batch()
    return sum(loss_of(model, batch) for model in scene.models)


def replayed_loss(scene):
    """As in gradient caching: a first call without a graph, and the same random numbers for the second."""
    model = scene.model()
    batch = scene.batch()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        scene.see(loss_of(model, batch))
    return loss_of(model, batch)


def loss_of_submodules(scene):
    x, y = scene.batch()
    model = scene.model()
    return functional.cross_entropy(model.down(model.up(model.trunk(x))), y)


def loss_with_gradients_taken(scene):
    """Takes the gradients of an input and a weight first, so that the graph is used twice."""
    x, y = scene.batch()
    model = scene.model()
    loss = model(x.requires_grad_(), y)["loss"]
    scene.see(*torch.autograd.grad(loss, [x, model.down.bias], retain_graph=True))
    return loss


def chained_loss(scene):
    x, y = scene.batch()
    logits = scene.models[0](x, y)["logits"]
    return scene.models[-1](logits.repeat(1, 2), y)["loss"]


RARER_LOSSES = [
    loss_outside,
    loss_of_all_models,
    replayed_loss,
    loss_of_submodules,
    loss_with_gradients_taken,
]


def backward_pass(scene):
    compute = scene.rng.choice([*[models_own_loss] * 5, *RARER_LOSSES, chained_loss])
    scene.script.append(compute.__name__)
    loss = compute(scene)
    do(scene, changes.BEFORE_BACKWARD)
    scene.script.append("backward")
    loss.backward()
    scene.see(loss)


def own_step(scene):
    for _ in range(scene.rng.choice([1, 1, 1, 2])):
        backward_pass(scene)
        do(scene, changes.ON_GRADIENTS, 2)
    set_to_none = scene.rng.random() < 0.8
    scene.script.append(f"step, and zero_grad({set_to_none})")
    for optimizer in scene.optimizers:
        optimizer.step()
    for optimizer in scene.optimizers:
        optimizer.zero_grad(set_to_none)


def compiled_step(scene):
    index = scene.index()
    batch = scene.batch()
    if step := scene.steps[index]:
        return scene.see(step(batch))
    (loss := loss_of(scene.models[index], batch)).backward()
    scene.optimizers[index].step()
    scene.optimizers[index].zero_grad()
    scene.see(loss)


def save(scene):
    scene.save()


def go_back(scene):
    if scene.saved:
        scene.load(scene.saved)


def restart(scene):
    """Saves, and resumes with new objects on another mesh."""
    scene.save()
    saved = scene.saved
    scene.build(scene.setup.placements[1])
    scene.load(saved)


def run(scene):
    is_own_loop = scene.setup.is_own_loop
    for turn in range(STEPS):
        do(scene, changes.IN_OWN_LOOP if is_own_loop else changes.ANYWHERE, 3)
        if turn == STEPS - 1 and scene.rng.random() < 0.3:
            do(scene, changes.RESHAPING, least=1)
        do(scene, [own_step if is_own_loop else compiled_step], least=1)
        if turn < STEPS - 1 and scene.rng.random() < 0.3:
            do(scene, [go_back, restart] if scene.saved else [save, save, restart], least=1)
    scene.script.append("the end")
    scene.see_all()


def check(seed, folder, placements=SIMULATED, device="cpu"):
    """Runs one program both ways. The masks of dropout can match only on the CPU."""
    setup = Setup.drawn(random.Random(seed), placements, has_dropout=device == "cpu")
    torch.manual_seed(seed)
    run(eager := Scene(setup, seed, False, device, folder))
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ShardirWarning)
        warnings.filterwarnings("ignore", "the step has compiled", ShardirWarning)
        sharded = Scene(setup, seed, True, device, folder)
        try:
            run(sharded)
        except Exception as error:
            error.add_note(_listing(seed, sharded, len(sharded.script)))
            raise
    for (line, actual), (_, expected) in zip(sharded.seen, eager.seen, strict=True):
        assert_close(actual, expected, _listing(seed, sharded, line))


def _listing(seed, scene, lines):
    return "\n".join([f"seed {seed}: {scene.setup}", *scene.script[:lines]])
