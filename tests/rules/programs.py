"""Running a plain function on a mesh, through the public API."""

import torch

import shardir


class Function(torch.nn.Module):
    """Calls `function` on its parameters, which are called `p0`, `p1` and so on, and then on its inputs."""

    def __init__(self, function, parameters=()):
        super().__init__()
        self.function = function
        for index, value in enumerate(parameters):
            self.register_parameter(f"p{index}", torch.nn.Parameter(value.detach().clone()))

    def forward(self, *inputs):
        return self.function(*self.parameters(), *inputs)


def compiled(function, mesh, *inputs, **options):
    """The forward-only step, and its batch. Each input is a tensor and its layout."""
    batch = tuple(tensor for tensor, _ in inputs)
    layouts = {index: layout for index, (_, layout) in enumerate(inputs)}
    return shardir.parallelize(
        Function(function), batch, mesh, inputs=layouts, plan={}, **options
    ), batch


def run(function, mesh, *inputs, **options):
    step, batch = compiled(function, mesh, *inputs, **options)
    return step(batch)


def loss_and_gradients(function, mesh, parameters, inputs=(), **options):
    """Reads the gradients off one SGD step. Each parameter and input is a tensor and its layout."""
    model, inputs = Function(function, [tensor for tensor, _ in parameters]), list(inputs)
    batch = tuple(tensor for tensor, _ in inputs)
    step = shardir.parallelize(
        model,
        batch,
        mesh,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        plan={f"p{index}": layout for index, (_, layout) in enumerate(parameters)},
        inputs={index: layout for index, (_, layout) in enumerate(inputs)},
        **options,
    )
    loss, after = step(batch), step.full_state_dict()
    return loss, [tensor - after[f"p{index}"] for index, (tensor, _) in enumerate(parameters)]


def eager_loss_and_gradients(function, parameters, inputs=()):
    leaves = [tensor.detach().clone().requires_grad_() for tensor, _ in parameters]
    loss = function(*leaves, *(tensor.clone() for tensor, _ in inputs))
    return loss.detach(), list(torch.autograd.grad(loss, leaves, materialize_grads=True))


def random_layout(rng, shape, axes, idle=0.15):
    """Puts each axis on some dim, whatever its size, and sometimes on a minor factor of it."""
    placed = [[] for _ in shape]
    for axis in rng.sample(axes, len(axes)):
        if shape and rng.random() > idle:
            rng.choice(placed).append(axis)
    spelled = []
    for size, own in zip(shape, placed, strict=True):
        majors = [major for major in range(2, size) if size % major == 0]
        if own and majors and rng.random() < 0.25:
            spelled.append(f"({(major := rng.choice(majors))}, {size // major}:{'*'.join(own)})")
        else:
            spelled.append("*".join(own) or "_")
    return f"[{', '.join(spelled)}]"
