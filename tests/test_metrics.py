"""`step.metrics` and `step.evaluate(fn=)` give the values of the global batch, however the step is split."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.module import functions_of
from tests.launcher import script_on_processes
from tests.models import Words, llama, words
from tests.parity import assert_close, parallel_step, seeded, sgd
from tests.zoo import text


def measured(model, batch):
    logits, labels = model(batch["ids"]), batch["labels"]
    loss, counted = F.cross_entropy(logits.flatten(0, 1), labels.flatten()), labels != -100
    return {
        "loss": loss,
        "same": loss,
        "accuracy": ((logits.argmax(-1) == labels) & counted).sum() / counted.sum(),
        "tokens": counted.sum(),
        "rows": logits.mean((1, 2)),
        "largest": logits.max(),
        "spread": (logits - logits.mean()).abs().mean(),
        "median": logits[..., 0].median(),
        "nested": {
            "bias": model.blocks[0].up.bias.clone(),
            "labels": labels,
            "name": "text",
            "zero": torch.zeros(()),
        },
    }


def assert_metrics(step, steps=2, rows=5):
    eager = seeded(Words)
    for turn in range(steps):
        batch = seeded(partial(words, rows), turn)
        expected = measured(eager, batch)
        eager.zero_grad()
        expected["loss"].backward()
        sgd(eager).step()
        assert_close(step(batch), expected.pop("loss"))
        assert step.metrics["nested"].pop("name") == expected["nested"].pop("name")
        assert_close(step.metrics, expected)
    assert_close(step.full_state_dict(), dict(eager.state_dict()))
    return eager


SPLITS = [
    (Mesh(dp=2, tp=2), {"plan": "megatron", "zero": 3, "clip_grad_norm": 100.0}),
    (Mesh(dp=2), {"microbatches": 2}),
    (Mesh(pp=2, cp=2), {"microbatches": 3}),
]


def check_split(mesh, options):
    step = parallel_step(Words, partial(words, 5), mesh, loss=measured, **options)
    assert step.metrics == {}
    eager, batch = assert_metrics(step), words(7)
    found, expected = step.evaluate(batch, fn=measured), measured(eager.eval(), batch)
    assert found["nested"].pop("name") == expected["nested"].pop("name")
    assert_close(found, expected)
    assert step.metrics["rows"].shape == (5,)


@pytest.mark.parametrize(("mesh", "options"), SPLITS, ids=str)
def test_metrics_are_those_of_the_global_batch(mesh, options):
    check_split(mesh, options)


def test_on_two_processes():
    script_on_processes("tests.test_metrics", 2)


def test_metrics_survive_the_text_form():
    model = seeded(Words)
    program = shardir.export(
        model, words(5), Mesh(dp=2), optimizer=sgd(model), loss=measured, microbatches=2
    )
    shardir.PassManager.parse("auto-parallel").run(program)
    assert_metrics(shardir.Step(shardir.Program.parse(str(program)), state=model.state_dict()))
    with pytest.raises(ShardirError, match=r"shardir\.metrics is not a tree"):
        shardir.Step(
            shardir.Program.parse(str(program).replace('"same", ', "")), state=model.state_dict()
        )


@dataclasses.dataclass
class Scores:
    loss: torch.Tensor
    twice: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x, {"twice": 2 * x}),
        lambda x: {"loss": x, "twice": 2 * x},
        lambda x: Scores(x, 2 * x),
    ],
)
def test_each_form_of_result(wrap):
    step = parallel_step(
        Words, words, Mesh(dp=2), loss=lambda model, batch: wrap(model(**batch)), plan={}
    )
    loss = step(words())
    assert_close(step.metrics, {"twice": 2 * loss})


@pytest.mark.parametrize("dp", [1, 2])
def test_a_metric_that_is_a_weight_keeps_its_value(dp):
    step = parallel_step(
        Words, words, Mesh(dp=dp), loss=lambda model, b: (model(**b), [model.head.weight.detach()])
    )
    step(words())
    (first,) = step.metrics
    step(words())
    assert torch.equal(first, seeded(Words).head.weight)


@pytest.mark.parametrize(
    "loss", [None, lambda model, b: model(**b), lambda model, b: ((y := model(**b)).loss, y)]
)
def test_a_models_own_output_adds_no_result(loss):
    model = llama(num_hidden_layers=1)
    program = shardir.export(model, text(), Mesh(dp=2), optimizer=sgd(model), loss=loss)
    assert len(functions_of(program.module)["step"].function_type.outputs) == 1


def test_a_lambda_that_is_written_anew_compiles_once():
    step, eager, batch = parallel_step(Words, words, Mesh(dp=2)), seeded(Words), words()

    def scaled(scale):
        return lambda model, batch: model(**batch) * scale

    for scale in (2, 2, 3, 2, 3):
        assert_close(step.evaluate(batch, scaled(scale)), eager(**batch) * scale)
    assert step.compiles == 3
    with pytest.raises(ShardirError, match="fn must be a function"):
        step.evaluate(batch, fn="accuracy")


class Merging(nn.Linear):
    """Like some adapters, it changes its weight when it leaves training. Like transformers, it asks for its device."""

    def train(self, mode=True):
        assert not self.weight.is_meta
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


def test_evaluate_runs_an_override_of_train_and_keeps_none_of_its_effects():
    model, eager, x = (
        seeded(lambda: Merging(4, 4)),
        seeded(lambda: Merging(4, 4)),
        torch.randn(4, 4),
    )
    step = shardir.parallelize(
        model, x, Mesh(dp=2), optimizer=sgd(model), loss=lambda model, x: model(x).sum()
    )
    start = step.full_state_dict()
    for _ in range(2):
        assert_close(step.evaluate(x), eager.eval()(x))
    assert_close(step.full_state_dict(), start, rtol=0, atol=0)
    assert model.training


def test_evaluate_on_a_model_from_from_pretrained(tmp_path):
    (eager := llama(num_hidden_layers=1)).save_pretrained(tmp_path)
    model, batch = type(eager).from_pretrained(tmp_path).train(), text()
    step = shardir.parallelize(model, batch, Mesh(dp=2), optimizer=sgd(model), plan={})
    assert_close(step.evaluate(batch).logits, eager.eval()(**batch).logits)
    assert model.training


if __name__ == "__main__":
    check_split(Mesh(dp=2), {"microbatches": 2, "zero": 1})
    check_split(Mesh(pp=2), {"microbatches": 2})
