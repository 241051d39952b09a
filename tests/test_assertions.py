"""A check that only raises stays in the program, and a step that fails it changes nothing."""

import contextlib
import logging
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from tests.launcher import on_ranks
from tests.parity import assert_close, assert_parity, seeded, sgd


def by_assert(x):
    assert (x < 50).all(), "too large"


def by_raise(x):
    if x.isnan().any() or x.max() >= 50:
        largest = x.max().item()
        raise ValueError(f"too large: {largest}")


def by_item(x):
    if not (x < 50).all().item():
        raise KeyError("too large")


def reported(x):
    try:
        with torch.no_grad():
            if x.max() >= 50:
                print("too large:", x.max())
                logging.getLogger(__name__).error("too large")
                raise ValueError
    except KeyError as error:
        raise OwnError from error
    finally:
        del x


def in_else(x):
    if x.max() < 50:
        return
    raise OwnError("too large")


def in_branch(x):
    def checked(x):
        torch._assert_async((x < -50).all(), "too large")
        return x.clone()

    torch.cond(x.max() >= 50, checked, torch.clone, (x,))


class OwnError(Exception):
    pass


CHECKS = {
    "assert": (by_assert, AssertionError),
    "raise": (by_raise, ValueError),
    "item": (by_item, KeyError),
    "reported": (reported, ValueError),
    "else": (in_else, RuntimeError),
    "cond": (in_branch, RuntimeError),
    "torch._assert": (lambda x: torch._assert(x.max() < 50, "too large"), AssertionError),
    "async": (lambda x: torch._assert_async(x.max() < 50, "too large"), RuntimeError),
    "check": (lambda x: torch._check_tensor_all(x < 50, lambda: "too large"), RuntimeError),
}


class Checked(nn.Module):
    def __init__(self, check=by_assert):
        super().__init__()
        self.up, self.down, self.check = nn.Linear(3, 6), nn.Linear(6, 2), check

    def forward(self, x):
        hidden = self.up(x)
        self.check(hidden.abs())
        return self.down(hidden.tanh()).square().mean()


def rows():
    return torch.randn(8, 3)


def assert_a_bad_batch_does_no_harm(check, error, mesh, **options):
    step = assert_parity(lambda: Checked(check), rows, mesh, steps=1, **options)
    before = step.full_state_dict()
    bad = rows()
    bad[-1] = 1e4  # only one rank, and one microbatch, has it
    with pytest.raises(error, match=r"test_assertions.py:\d+: "):
        step(bad)
    assert_close(step.full_state_dict(), before, rtol=0, atol=0)
    assert step(rows()).isfinite()


@pytest.mark.sampled(count=4, keep=["assert", "raise", "item", "check"])
@pytest.mark.parametrize("name", CHECKS)
def test_each_form_of_check(name):
    assert_a_bad_batch_does_no_harm(*CHECKS[name], Mesh(dp=2))


@pytest.mark.sampled(count=1, keep=["pp-microbatches"])
@pytest.mark.parametrize(
    "options",
    [
        dict(mesh=Mesh(dp=2, tp=2), plan="megatron", zero=3),
        dict(mesh=Mesh(pp=2)),
        dict(mesh=Mesh(pp=2, dp=2), microbatches=2),
        dict(mesh=Mesh(dp=2), microbatches=2, recompute="up", tiles=2, dynamic=True),
    ],
    ids=["tp", "pp", "pp-microbatches", "microbatches"],
)
def test_a_check_under_options(options):
    assert_a_bad_batch_does_no_harm(by_assert, AssertionError, **options)


class Layer(Checked):
    def forward(self, x):
        self.check(x.abs())
        return 4 * x + self.up(x)[:, :3].tanh() + self.down.bias.sum()


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(8)))

    def forward(self, x):
        return self.layers(x).mean()


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("mesh", [Mesh(dp=2), Mesh(pp=2)], ids=str)
def test_each_of_many_like_layers_makes_its_check(mesh):
    model = seeded(Deep)
    for layer in model.layers:
        (
            nn.init.zeros_(layer.up.weight),
            nn.init.zeros_(layer.up.bias),
            nn.init.zeros_(layer.down.bias),
        )
    step = shardir.parallelize(
        model, rows(), mesh, optimizer=torch.optim.SGD(model.parameters(), 0)
    )
    step(torch.zeros(8, 3))
    for depth in (0, 3, 5, 7):  # tanh(0) is 0, so each layer only multiplies by 4
        with pytest.raises(AssertionError):
            step(torch.full((8, 3), 51 / 4**depth))
    step(torch.full((8, 3), 49 / 4**7))


def test_a_call_in_an_own_loop_is_compiled_with_its_check():
    model = shardir.distribute(seeded(lambda: Checked(by_raise)), Mesh(dp=2))
    with pytest.raises(ValueError, match="too large"):
        model(rows() * 1e4)
    model(rows()).backward()
    assert "Python" not in shardir.report_of(model)


def caught(x):
    try:
        by_raise(x)
    except ValueError:
        x.zero_()


def half_of_a_condition(x):
    if x.max() > 50 and x.min() < 0:
        raise ValueError


def logged(x):
    if x.max() > 50:
        print("large")


def caught_second(x):
    try:
        by_raise(x)
    except KeyError:
        raise OwnError from None
    except ValueError:
        pass


def caught_unless_strict(x, strict=False):
    try:
        by_raise(x)
    except ValueError:
        if strict:
            raise


def suppressed(x):
    with contextlib.suppress(ValueError):
        by_raise(x)


@contextlib.contextmanager
def ignoring(kind):
    try:
        yield
    except kind:
        print("ignored")


class Ignoring:
    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        return kind is ValueError


MANAGERS = SimpleNamespace(ignoring=Ignoring())


def in_a_generator(x):
    with torch.no_grad(), ignoring(ValueError):
        by_raise(x)


def in_an_attribute(x):
    with MANAGERS.ignoring:
        by_raise(x)


def in_a_stack(x):
    with contextlib.ExitStack() as stack:
        stack.enter_context(Ignoring())
        by_raise(x)


@contextlib.contextmanager
def suppressing():
    with contextlib.suppress(ValueError):
        yield


class AlsoIgnoring(Ignoring):
    def __exit__(self, *error):
        return super().__exit__(*error)


def in_a_generator_with_another(x):
    with suppressing():
        by_raise(x)


def in_a_subclass(x):
    with AlsoIgnoring():
        by_raise(x)


@ignoring(ValueError)
def in_a_decorator(x):
    by_raise(x)


SCALER = SimpleNamespace(scale=1.0, skipped=[])


def assigns_first(x):
    if x.max() > 50:
        SCALER.scale /= 2
        raise OverflowError


def calls_first(x):
    if x.max() > 50:
        print("large")
        SCALER.skipped.append(1)
        raise OverflowError


@pytest.mark.parametrize(
    "check",
    [
        *(caught, caught_second, caught_unless_strict, suppressed),
        *(in_a_generator, in_an_attribute, in_a_stack, in_a_decorator),
        *(in_a_generator_with_another, in_a_subclass),
        *(half_of_a_condition, logged, assigns_first, calls_first),
    ],
)
def test_a_branch_that_does_more_than_raise_is_still_refused(check):
    with pytest.raises(ShardirError, match="depends on a tensor's values"):
        shardir.export(Checked(check), rows(), Mesh(dp=2))


@contextlib.contextmanager
def timed():
    try:
        yield
    finally:
        print("done")


def test_a_check_inside_managers_that_let_errors_pass_is_kept():
    def check(x):
        with timed(), torch.no_grad(), contextlib.ExitStack(), torch.profiler.record_function("a"):
            by_raise(x)

    for _ in range(2):  # the second `record_function` of a process is a new object
        assert "aten.assert" in str(shardir.export(Checked(check), rows(), Mesh(dp=2)))


@pytest.mark.slow
def test_a_saved_program_and_a_standalone_graph_keep_the_check():
    model = seeded(Checked)
    text = str(shardir.export(model, rows(), Mesh(dp=1), optimizer=sgd(model)))
    program = shardir.PassManager("auto-parallel").run(shardir.Program.parse(text))
    assert "aten.assert" in str(program) and "_assert_async" in program.graph().code


class Placed(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.embed, self.project, self.place = nn.Embedding(3, 4), nn.Linear(5, 4), place

    def forward(self, ids, features):
        x = self.place(self.embed(ids), ids == 0, self.project(features))
        return (x * torch.arange(ids.shape[1], device=x.device)[:, None]).square().mean()


def assigned(x, mask, features):
    x = x.clone()
    x[mask] = features
    return x


def added(x, mask, features):
    x = x.clone()
    x[mask] += features
    return x


def added_apart(x, mask, features):
    x = x.clone()
    rows = features + x[mask, :] - features[0] + 2
    x *= 3
    x[mask, :] = rows
    return x


PLACES = {
    "by row": lambda x, mask, features: x.masked_scatter(mask[..., None], features),
    "expanded": lambda x, mask, y: x.clone().masked_scatter_(mask[..., None].expand_as(x), y),
    "by element": lambda x, mask, y: x.masked_scatter(mask[..., None] & (x > 0), y),
    "assigned": assigned,
    "added": added,
    "added apart": added_apart,
}


def with_features():
    ids = torch.randint(3, (3, 5))
    ids[0, 1:3] = 0
    return ids, torch.randn(int((ids == 0).sum()), 5)


@pytest.mark.sampled(count=1, keep=["assigned"])
@pytest.mark.parametrize("name", PLACES)
def test_a_write_through_a_mask_takes_any_count_and_checks_it(name):
    step = assert_parity(lambda: Placed(PLACES[name]), with_features, Mesh(dp=2), steps=4)
    assert step.compiles == 2
    with pytest.raises(RuntimeError, match=r"too few|one row"):
        step((torch.zeros(3, 5, dtype=torch.long), torch.randn(2, 5)))


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("seed", range(16))
def test_writes_through_masks_under_random_options(seed):
    rng = random.Random(seed)
    place = PLACES[rng.choice(sorted(PLACES))]
    mesh = rng.choice([Mesh(dp=2), Mesh(dp=3), Mesh(dp=2, tp=2), Mesh(cp=2), Mesh(dp=2, cp=2)])
    choices = dict(
        zero=[0, 1, 3], microbatches=[1, 2], skip_rows=[False, True], dynamic=[None, True]
    )
    options = {name: rng.choice(values) for name, values in choices.items()}
    assert_parity(lambda: Placed(place), with_features, mesh, steps=3, **options)


def through_another_mask(x, mask, features):
    rows = x[mask] + features
    return assigned(x, mask.flip(1), rows)


def through_a_changed_mask(x, mask, features):
    rows = x[mask] + features
    mask[:, :2] = mask[:, :2].flip(1)
    return assigned(x, mask, rows)


OTHER_USES = {
    "another mask": through_another_mask,
    "a changed mask": through_a_changed_mask,
    "a product": lambda x, mask, y: assigned(x, mask, x[mask] * y),
    "subtracted": lambda x, mask, y: assigned(x, mask, y - x[mask]),
    "wider": lambda x, mask, y: assigned(x, mask, x[mask] + y.double()),
    "length": lambda x, mask, y: x * len(x[mask]),
    "joined": lambda x, mask, y: x * torch.cat([y, x[mask]]).sum(),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_other_uses_of_masked_rows_are_refused(name):
    with pytest.raises(ShardirError, match="depends on a tensor's values"):
        shardir.export(Placed(OTHER_USES[name]), with_features(), Mesh(dp=2))


def test_masked_rows_cannot_leave_a_trace():
    class Selecting(nn.Linear):
        def forward(self, x, keeps):
            y = super().forward(x)
            rows = y[x[:, 0] > 0]
            self.kept = rows if keeps else None
            return y if keeps else rows

    x = torch.randn(6, 4)
    for keeps in (False, True):
        eager, model = (seeded(lambda: Selecting(4, 4)) for _ in range(2))
        shardir.distribute(model, Mesh(dp=2))
        assert_close(model(x, keeps), eager(x, keeps))
        assert not keeps or torch.allclose(model.kept, eager.kept)


def test_a_number_of_another_dtype_leaves_the_other_elements_as_they_are():
    class Marking(nn.Module):
        def forward(self, ids):
            return assigned(ids, ids % 2 == 0, torch.tensor(2.5))

    ids = 2**24 + torch.arange(4)  # of which fp32 has only the even ones
    assert torch.equal(shardir.parallelize(Marking(), ids, Mesh(dp=2))(ids), Marking()(ids))


def fails_on_all_ranks(rank):
    assert_a_bad_batch_does_no_harm(by_raise, ValueError, Mesh(dp=2), zero=3)
    assert_a_bad_batch_does_no_harm(by_raise, ValueError, Mesh(pp=2), microbatches=2)


@pytest.mark.slow
def test_on_real_processes():
    on_ranks(fails_on_all_ranks)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.scale, self.function = nn.Parameter(torch.ones(2)), function

    def forward(self, x):
        return self.function(x, self.scale).square().mean()


def matrices():
    return torch.eye(2) * (1 + torch.rand(4, 1, 1))


def with_jitter(x, scale):
    try:
        return torch.linalg.cholesky(x * scale)
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(x * scale + torch.eye(2))


@pytest.mark.sampled(count=1, keep=["one_hot"])
@pytest.mark.parametrize("name", ["cholesky", "inv", "solve", "one_hot"])
def test_torchs_own_checks_stay(name):
    function = {
        "cholesky": lambda x, scale: torch.linalg.cholesky(x * scale),
        "inv": lambda x, scale: torch.linalg.inv(x * scale),
        "solve": lambda x, scale: torch.linalg.solve(x * scale, x),
        "one_hot": lambda x, scale: nn.functional.one_hot(x[:, 0, 0].long() - 1, 2) * scale,
    }[name]
    step = assert_parity(lambda: Applying(function), matrices, Mesh(dp=2), steps=1)
    before = step.full_state_dict()
    bad = matrices()
    bad[-1] = 0
    with pytest.raises((RuntimeError, ShardirError), match=r"singular|out of bounds"):
        step(bad)
    assert_close(step.full_state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_factorization_whose_failure_is_caught_runs_as_python():
    bad = matrices()
    bad[-1] = 0
    loss = shardir.distribute(Applying(with_jitter), Mesh(dp=2))(bad)
    assert_close(loss, Applying(with_jitter)(bad))
