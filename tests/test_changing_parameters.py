"""Parameters that come and go between steps keep eager PyTorch's optimizer state."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from shardir import Mesh, ShardirError
from tests.loops import Net, Run, batch, compare


def old_head_stays_in_the_optimizer(run):
    old = run.model.down
    run.model.down = nn.Linear(10, 3)
    run.optimizer.add_param_group({"params": run.model.down.parameters()})
    run.optimizer.zero_grad()
    run.train(2)
    run.see(old.weight)
    run.model.down = old
    run.optimizer.zero_grad()


def resized_with_fresh_state(run):
    run.model.shift = torch.zeros(4)
    for parameter in run.model.down.parameters():
        parameter.data, parameter.grad = torch.cat([parameter.data, parameter.data[:1]]), None
        del run.optimizer.state[parameter]
    run.train(2)
    run.see(len(run.optimizer.state))
    run.model.gain = torch.tensor(2.0)


def leaves_and_comes_back_with_fresh_state(run):
    parameter = run.optimizer.param_groups[0]["params"].pop()
    del run.optimizer.state[parameter]
    run.train()
    run.optimizer.add_param_group({"params": [parameter]})


def frozen_after_a_backward_pass_of_the_loop(run):
    run.model(*batch(9)).backward()
    run.model.up.requires_grad_(False)


CHANGES = [
    old_head_stays_in_the_optimizer,
    resized_with_fresh_state,
    leaves_and_comes_back_with_fresh_state,
    frozen_after_a_backward_pass_of_the_loop,
]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("change", CHANGES)
def test_the_optimizer_follows(change, kind, tmp_path):
    def loop(run):
        run.start(kind(run.model.parameters(), lr=0.02, eps=1e-3))
        run.train()
        change(run)
        run.train()
        if run.mesh:
            run.step.save(tmp_path)
            run.step.load(tmp_path)
        run.train()

    compare(loop, mesh=Mesh(dp=2), zero=3)


def test_a_parameter_that_has_left_the_model_is_not_trained_through_the_loss():
    run = Run(Net(), Mesh(dp=2))
    old = run.model.down
    run.start(loss=lambda model, batch: model(*batch) + old.bias.square().sum())
    run.model.down = nn.Linear(10, 3)
    with pytest.raises(ShardirError, match=r"holds .*bias and the step uses it"):
        run.train()


def test_the_plan_may_name_what_the_model_no_longer_has():
    def loop(run):
        run.start()
        run.train()
        prune.l1_unstructured(run.model.up, "weight", 0.5)
        run.train(2)

    compiled = compare(loop, mesh=Mesh(tp=2), plan={"up.weight": "[tp, _]", "down": "rowwise"})
    assert compiled.model.down.weight.to_local().shape == (3, 5)


@pytest.mark.parametrize("in_model", [False, True])
def test_an_optimizer_that_waits_for_the_steps_gradients_is_refused(in_model):
    run, scale = Run(Net(), Mesh(dp=2)), nn.Parameter(torch.ones(()))
    run.start(
        torch.optim.SGD(run.model.up.parameters()), loss=lambda model, batch: model(*batch) * scale
    )
    second = torch.optim.SGD([run.model.down.bias if in_model else scale], lr=1.0)
    run.train()
    run.optimizer.step()
    with pytest.raises(ShardirError, match="leaves no gradients"):
        second.step()
    (parameter,) = second.param_groups[0]["params"]
    expected = parameter.detach() - 1
    parameter.sum().backward()
    second.step()
    torch.testing.assert_close(parameter.detach(), expected)


def test_a_leftover_optimizer_step_that_accumulates_is_refused():
    run = Run(Net(), Mesh(dp=2))
    run.start()
    for steps in (3, 1):  # a warm-up, and then one after each step
        run.train(steps)
        run.optimizer.step()
    run.train(2)
    with pytest.raises(ShardirError, match="microbatches="):
        run.optimizer.step()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_second_update_for_gradients_from_before_the_step_is_refused(set_to_none):
    run = Run(Net(), Mesh(dp=2))
    run.start()
    for _ in range(2):  # updates of the loop's own may alternate with the steps
        run.train()
        run.model.up.weight.abs().sum().backward()
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=set_to_none)
    run.model.up.weight.abs().sum().backward()
    run.train()
    with pytest.raises(ShardirError, match="add that term to loss="):
        run.optimizer.step()
