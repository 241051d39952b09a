"""A trace is reused only if guards cover all that it read. Otherwise the model's Python runs at every step."""

import contextvars
import gc
import itertools
import operator
import os
import queue
import random
import sys
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.options.definitions import Options
from shardir.session.traces.cache import TraceCache
from shardir.session.traces.source import Mode, SourceModel
from tests import odd_state
from tests.launcher import on_processes
from tests.loops import Run, batch, compare
from tests.zoo import ZOO, text

WEIGHTS = (1.0, 1.0, 1.0, 2.0, 3.0, 3.0, 3.0, 1.0)
CASES = odd_state.GUARDED + odd_state.UNGUARDED
COMMON = [odd_state.thread_local, odd_state.cache_that_the_loop_fills_again, odd_state.data_frame]


class Scaled(nn.Module):
    def __init__(self, read=lambda: 1):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(6, 3)
        self.read = read

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.layer(x), y) * self.read()


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        yield


def remarks(caplog):
    records = (record for record in caplog.records if record.name.startswith("shardir"))
    return [record for record in records if "simulating" not in record.message]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def selector(model, example=None, loss=None, device="cpu"):
    """Returns a function that finds or makes the trace for a step, and compiles nothing."""
    example = example or batch(0)
    traces = TraceCache(
        SourceModel(model, Options(dynamic=False), [sgd(model)], loss, torch.device(device)),
        example,
    )
    traces.is_compiled = lambda _: True

    def select():
        selection = traces.select(example, Mode())
        traces.confirm()
        return selection

    return select


def changing(write):
    """Yields before each step, once the weight is that step's."""
    for previous, weight in itertools.pairwise((1.0, *WEIGHTS)):
        if weight != previous:
            write(weight)
        yield


def own_loop(model, steps):
    """Returns the losses and the last weights of a loop with its own backward pass."""
    optimizer = sgd(model)
    losses = []
    for turn, _ in enumerate(steps):
        losses.append(loss := model(*batch(turn)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses], [
        parameter.tolist() for parameter in model.parameters()
    ]


def started(case, folder):
    read, write = case(folder.mktemp("state"))
    write(1.0)
    return read, write


@pytest.mark.parametrize("case", CASES)
def test_a_trace_follows_a_weight_that_is_read_in_an_odd_way(case, tmp_path_factory, caplog):
    read, write = started(case, tmp_path_factory)
    select = selector(Scaled(read))
    steps = [(select(), read()) for _ in changing(write)]
    pairs = {(selection.guard.digest, weight) for selection, weight in steps}
    assert len(pairs) == len(dict(pairs)) == len({weight for _, weight in pairs}) > 1

    if case in odd_state.GUARDED:
        assert not any(steps[turn][0].traced for turn in (2, 5, 6)) and not remarks(caplog)
    else:
        (remark,) = remarks(caplog)
        file, _, line = remark.where.rpartition(":")
        lines = range(
            case.__code__.co_firstlineno,
            max(line or 0 for *_, line in case.__code__.co_lines()) + 1,
        )
        assert file == odd_state.__file__ and int(line) in lines, remark.message
        assert "traced again at every step, which takes" in remark.text


@pytest.mark.parametrize(
    "case", [c if c in COMMON else pytest.param(c, marks=pytest.mark.slow) for c in CASES]
)
def test_a_step_trains_with_such_a_weight(case, tmp_path_factory):
    def loop(run):
        read, write = started(case, tmp_path_factory)
        run.start(sgd(run.model), lambda model, batch: model(*batch) * read())
        for _ in changing(write):
            run.train()

    compare(loop, Scaled, Mesh(dp=2))


@pytest.mark.parametrize("case", [odd_state.context_variable, odd_state.json_file])
def test_an_own_loop_trains_with_such_a_weight(case, tmp_path_factory, caplog):
    results = []
    for mesh in (None, Mesh(dp=2)):
        read, write = started(case, tmp_path_factory)
        model = Scaled(read)
        results.append(
            own_loop(shardir.distribute(model, mesh) if mesh else model, changing(write))
        )
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-6)
    assert ["traced again" in remark.text for remark in remarks(caplog)] == [True] * (
        case in odd_state.UNGUARDED
    )


def test_a_backward_pass_is_refused_if_its_forward_pass_cannot_be_repeated(tmp_path_factory):
    read, write = started(odd_state.path, tmp_path_factory)
    loss = shardir.distribute(Scaled(read), Mesh(dp=2))(*batch(0))
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    write(2.0)
    with pytest.raises(ShardirError, match=r"odd_state\.py.*change it after backward"):
        loss.backward()


def seeded(seed):
    random.seed(seed)
    np.random.seed(seed)
    return {
        "numpy": np.random.default_rng(seed).random,
        "legacy": np.random.RandomState(seed).rand,
        "python": random.Random(seed).random,
        "global": random.random,
        "global numpy": lambda: np.random.rand(),
    }


@pytest.mark.parametrize("kind", seeded(0))
def test_a_generator_picks_a_branch_at_each_step(kind, caplog):
    def loop(run):
        draw = seeded(1)[kind]
        run.start(sgd(run.model), lambda model, batch: model(*batch) * (3 if draw() < 0.3 else 1))
        for rows in (
            (8, 8, 6, 5, 8, 8, 8, 8) if kind == "numpy" else (8,) * 5
        ):  # a new shape takes several traces
            run.train(make_batch=lambda turn, rows=rows: batch(turn, rows))
        run.see(draw())

    compare(loop, Scaled, Mesh(dp=2))
    (remark,) = remarks(caplog)
    assert "random generator" in remark.text and remark.where.startswith(__file__)


def torch_draws():
    generator = torch.Generator().manual_seed(1)
    return lambda: torch.rand((), generator=generator)


def from_a_queue():
    values = queue.Queue()
    for value in range(1, 9):
        values.put(value)
    return lambda: values.get()


def from_a_loader():
    values = iter(torch.utils.data.DataLoader(range(1, 9)))
    return lambda: next(values)[0]


def in_a_loop():
    values = {"main": itertools.cycle([1, 2, 3])}
    return lambda: sum(value for value, _ in zip(values["main"], "ab", strict=False))


STREAMS = {
    "count": lambda: itertools.count(1).__next__,
    "generator": lambda: (lambda values: lambda: next(values))(value for value in range(1, 9)),
    "loop": in_a_loop,
    "queue": from_a_queue,
    "loader": from_a_loader,
}


@pytest.mark.parametrize("make", [torch_draws, lambda: seeded(1)["numpy"], *STREAMS.values()])
def test_a_trace_that_fails_shifts_nothing(make, caplog):
    results = []
    for mesh in (None, Mesh(dp=2)):
        model = Scaled(make())
        results.append(
            (
                own_loop(shardir.distribute(model, mesh) if mesh else model, range(3)),
                float(model.read()),
            )
        )
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-6)
    (remark,) = remarks(caplog)
    assert "op by op" in remark.text


@pytest.mark.parametrize("kind", STREAMS)
def test_a_step_refuses_a_stream_before_it_takes_from_it(kind):
    read = STREAMS[kind]()
    with pytest.raises(ShardirError, match="takes values from the iterator"):
        selector(Scaled(read))()
    assert read() == STREAMS[kind]()()


def test_what_the_code_only_could_have_used_costs_nothing(tmp_path):
    class Trainer:
        def __init__(self, stream):
            self.stream = self.state = stream  # torch's code has these names too
            self.parts = {"weight": 2.0, "batches": itertools.count()}
            self.verbose = False

        def loss(self, model, batch):
            if self.verbose:
                print(os.times(), file=self.stream)
            return model(*batch) * self.parts["weight"]

    with (tmp_path / "log").open("w") as stream:
        trainer = Trainer(stream)
        select = selector(Scaled(), loss=trainer.loss)
        assert select().traced and not select().traced
        assert next(trainer.parts["batches"]) == 0 and not select().traced
        trainer.verbose = True
        assert select().traced and select().traced


def test_a_weak_reference_to_the_model_costs_nothing_and_another_may_die():
    model, box = Scaled(), odd_state.Box()
    parent, other = weakref.ref(model), weakref.ref(box)
    model.read = lambda: 1 + parent().training
    select = selector(model)
    assert select().traced and not select().traced
    model.read = lambda: 2 if other() else 3
    with_box = select().guard.digest
    del box
    gc.collect()
    assert select().guard.digest != with_box


def test_each_thread_has_its_own_locals():
    read, write = odd_state.thread_local(None)
    write(2.0)
    select, digests = selector(Scaled(read)), []
    digests.append(select().guard.digest)
    thread = threading.Thread(target=lambda: digests.append(select().guard.digest))
    thread.start()
    thread.join()
    assert len(set(digests)) == 2


def test_a_patch_of_a_library_takes_effect(monkeypatch):
    select = selector(Scaled())
    digests = [select().guard.digest]
    linear = nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *arguments: linear(*arguments) * 2)
    digests.append(select().guard.digest)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: linear(x, self.weight))
    digests.append(select().guard.digest)
    assert len(set(digests)) == 3


def test_a_hook_that_is_added_again_needs_no_trace():
    model = Scaled()
    select = selector(model)
    for turn in range(3):
        with model.layer.register_forward_hook(
            lambda module, args, kwargs, output: output * 2, with_kwargs=True
        ):
            assert bool(select().traced) == (turn == 0)


def test_a_loss_may_read_the_steps_last_norm():
    def loop(run):
        def loss(model, batch):
            norm = getattr(run.step, "grad_norm", None)
            return model(*batch) * (1 if norm is None else 1 + norm)

        run.start(sgd(run.model), loss)
        for _ in range(3):
            run.train()
            if run.mesh is None:
                run.step.grad_norm = nn.utils.get_total_norm(
                    [each.grad for each in run.model.parameters()]
                )

    compare(loop, Scaled, Mesh(dp=2), clip_grad_norm=1e9)


def draws_on_ranks():
    def loop(run):
        draw = seeded(1)["numpy"]
        run.start(sgd(run.model), lambda model, batch: model(*batch) * (3 if draw() < 0.3 else 1))
        run.train(5)

    compare(loop, Scaled, Mesh(dp=2))
    run, local = Run(Scaled(), Mesh(dp=2)), types.SimpleNamespace(name="SAME")
    os.environ.update(SAME="1", OWN=os.environ["RANK"])
    run.start(
        sgd(run.model), lambda model, batch: model(*batch) * int(dict(os.environ)[local.name])
    )
    run.train()
    local.name = "OWN"
    with pytest.raises(ShardirError, match="trace of the model"):
        run.train()


@pytest.mark.slow
def test_ranks_that_trace_at_every_step_stay_in_step():
    on_processes(draws_on_ranks)


def test_tracing_at_every_step_leaves_nothing_behind(tmp_path_factory):
    select = selector(Scaled(started(odd_state.path, tmp_path_factory)[0]))
    counts = []
    for _ in range(3):
        for _ in range(5):
            select()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 20


def test_a_symbol_has_the_type_of_its_number():
    def loss(model, batch):
        is_plain = (
            type(batch[0].shape[0]) is int and type(model.weight) is float and isinstance(int, type)
        )
        return model(*batch) * (model.weight if is_plain else 7)

    def loop(run):
        run.model.weight = 1.0
        run.start(sgd(run.model), loss)
        for rows in (8, 6, 5, 4):
            run.model.weight = rows / 2 - 3
            run.train(make_batch=lambda turn, rows=rows: batch(turn, rows))

    assert compare(loop, Scaled, Mesh(dp=1)).step.compiles == 2


def test_a_function_among_the_arguments_is_guarded():
    class Given(Scaled):
        def forward(self, x, y, read):
            return super().forward(x, y) * read()

    def losses(model):
        read, write = odd_state.thread_local(None)
        return [model(*batch(0), read).item() for _ in changing(write)]

    assert losses(shardir.distribute(Given(), Mesh(dp=1))) == pytest.approx(losses(Given()))


def test_an_object_in_a_registry_of_transformers_is_followed(monkeypatch):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    class Counting:
        calls = 0

        def __call__(self, *args, **kwargs):
            self.calls += 1
            return sdpa_attention_forward(*args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attention := Counting())
    selection = selector(ZOO["llama"][0](), text())()
    assert attention.calls == 0
    selection.guard.effects.apply(selection.snapshot, [])
    assert attention.calls == 2


def test_a_call_that_reads_gradients_sees_those_that_have_accumulated(caplog):
    def gradient(model):
        model.read = lambda: 1 if model.layer.bias.grad is None else 2
        for turn in range(2):
            model(*batch(turn)).backward()
        return model.layer.weight.grad.tolist()

    torch.testing.assert_close(
        gradient(shardir.distribute(Scaled(), Mesh(dp=2))), gradient(Scaled())
    )
    assert "reads a gradient" in caplog.text


def test_a_step_reads_the_gradient_of_another_model_anew():
    other = nn.Parameter(torch.ones(()))
    select, digests = selector(Scaled(lambda: other.grad)), set()
    for value in (1.0, 2.0):
        other.grad = torch.tensor(value)
        digests.add(select().guard.digest)
    assert len(digests) == 2


def test_asking_for_the_seed_is_refused():
    with pytest.raises(ShardirError, match=r"test_guards\.py.*asks for torch's seed"):
        selector(Scaled(lambda: torch.initial_seed() % 7))()


def test_export_refuses_to_keep_a_value(tmp_path_factory):
    with pytest.raises(shardir.ShardirError, match=r"odd_state\.py.*opens a file"):
        shardir.export(
            Scaled(started(odd_state.json_file, tmp_path_factory)[0]), batch(0), Mesh(dp=2)
        )


def test_what_only_the_backward_pass_reads_must_not_change_before_it():
    class Hooked(Scaled):
        def forward(self, x, y):
            loss = super().forward(x, y) * self.early
            loss.register_hook(lambda gradient: gradient * self.late)
            return loss * 1

    model = Hooked()
    model.early = model.late = 1.0
    shardir.distribute(model, Mesh(dp=1))
    loss = model(*batch(0))
    model.early = 2.0
    loss.backward()
    loss = model(*batch(0))
    model.late = 2.0
    with pytest.raises(ShardirError, match=r"model\.late has changed since the forward pass"):
        loss.backward()


def test_a_debugger_keeps_its_lines():
    read, write = odd_state.computed_name(None)
    select, events = selector(Scaled(read)), []

    def debugger(frame, event, _):
        if frame.f_code is not read.__code__:
            return None
        events.append(event)
        return debugger

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        first = select()
    finally:
        sys.settrace(previous)
    assert events == ["call", "line", "return"] and not select().traced
    write(2.0)
    assert select().guard.digest != first.guard.digest


def counting(kind):
    """Returns a function that counts its calls in an object of some kind."""
    variable, local, table = (
        contextvars.ContextVar("calls", default=0),
        threading.local(),
        bytearray(1),
    )
    return {
        "context variable": lambda: (variable.set(variable.get() + 1), variable.get())[1],
        "thread-local": lambda: (
            setattr(local, "calls", getattr(local, "calls", 0) + 1),
            local.calls,
        )[1],
        "buffer": lambda: (operator.setitem(table, 0, table[0] + 1), table[0])[1],
        "environment": lambda: (
            os.environ.update(CALLS=os.getenv("CALLS", "") + "x"),
            len(os.environ["CALLS"]),
        )[1],
    }[kind]


@pytest.mark.parametrize("kind", ["context variable", "thread-local", "buffer", "environment"])
def test_a_count_goes_up_with_each_step_and_not_with_each_trace(kind):
    select = selector(Scaled(count := counting(kind)))
    for _ in range(2):
        select()
        selection = select()
        selection.guard.effects.apply(selection.snapshot, [])
    assert count() == 3


def with_lora():
    import peft

    return peft.get_peft_model(ZOO["llama"][0](), peft.LoraConfig(task_type="CAUSAL_LM"))


STOCK = {**ZOO, "lora": (with_lora, text)}


@pytest.mark.parametrize(
    "name", [n if n == "lora" else pytest.param(n, marks=pytest.mark.slow) for n in STOCK]
)
def test_a_stock_model_stays_on_the_fast_path(name, caplog):
    make_model, make_batch = STOCK[name]
    select = selector(make_model(), make_batch())
    for _ in range(2):  # the first call may set an attribute or add hooks
        selection = select()
        selection.guard.effects.apply(selection.snapshot, [])
    assert not select().traced and not remarks(caplog)


def test_switching_checkpointing_off_and_on_as_grpo_does_needs_no_trace():
    model = ZOO["llama"][0]()
    select, traced = selector(model, text()), []
    for _ in range(4):
        for switch in (model.gradient_checkpointing_enable, model.gradient_checkpointing_disable):
            switch()
            selection = select()
            selection.guard.effects.apply(selection.snapshot, [])
            traced.append(bool(selection.traced))
    assert not any(traced[4:])


def test_a_hook_that_only_repeats_the_last_needs_no_new_walk():
    model = ZOO["llama"][0]()
    model.enable_input_require_grads()
    select = selector(model, text())
    for _ in range(2):  # the first call may set an attribute or add hooks
        before = select()
        before.guard.effects.apply(before.snapshot, [])
    before = select()
    model.enable_input_require_grads()
    assert select().snapshot is before.snapshot
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: 2 * output)
    assert select().traced
