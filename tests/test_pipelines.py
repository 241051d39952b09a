"""Pipeline stages beside eager PyTorch. On real processes, it checks the row of MATRIX that it is given."""

import copy
import os
import sys

import pytest
import torch
import transformers as hf
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.module import functions_of
from shardir.passes.localizing.localize import localized
from tests import zoo
from tests.launcher import script_on_processes
from tests.parity import adamw, assert_close, assert_parity, parallel_step, seeded, sgd


class PositionedLlama(nn.Module):
    """A Llama that also has a learned position embedding."""

    def __init__(self, layers, tied):
        super().__init__()
        config = hf.LlamaConfig(**zoo.GQA | {"num_hidden_layers": layers}, tie_word_embeddings=tied)
        self.positions = nn.Embedding(16, config.hidden_size)
        self.llama = hf.LlamaForCausalLM(config)

    def forward(self, input_ids, labels):
        ones = torch.ones_like(input_ids)
        embedded = self.llama.model.embed_tokens(input_ids) + self.positions(ones.cumsum(1) - ones)
        return self.llama(inputs_embeds=embedded, labels=labels).loss


def tokens():
    return zoo.text(4, 16)


MATRIX = {
    "dp2": (dict(dp=2), 2, [dict(zero=1, lazy=True), dict(precision="bf16")]),
    "tp2": (dict(tp=2), 2, [dict(sequence_parallel=True), dict(lazy=True)]),
    "pp2": (dict(pp=2), 2, [dict(lazy=True), {}]),
    "pp2-deep": (dict(pp=2), 4, [dict(precision="bf16", lazy=True), dict(schedule="interleaved")]),
    "dp2-tp2": (dict(dp=2, tp=2), 2, [dict(zero=1), dict(sequence_parallel=True)]),
    "dp2-pp2": (dict(dp=2, pp=2), 2, [dict(zero=1), dict(schedule="gpipe", lazy=True)]),
    "tp2-pp2": (
        dict(tp=2, pp=2),
        2,
        [dict(lazy=True), dict(sequence_parallel=True, precision="bf16")],
    ),
    "dp2-tp2-pp2": (
        dict(dp=2, tp=2, pp=2),
        2,
        [dict(zero=1, sequence_parallel=True, lazy=True), {}],
    ),
}
"""The mesh, the number of layers, and the options with the head tied and untied."""


def check_row(name, tied):
    axes, layers, (tied_options, untied_options) = MATRIX[name]
    options = dict(
        tied_options if tied else untied_options,
        microbatches=2,
        clip_grad_norm=0.5,
        plan="megatron",
    )
    check = assert_tracks_bf16 if "precision" in options else assert_parity
    check(
        lambda: PositionedLlama(layers, tied),
        tokens,
        Mesh(**axes),
        steps=2,
        optimizer=adamw,
        **options,
    )


def assert_tracks_bf16(make_model, make_batch, mesh, steps, optimizer, **options):
    """Beside an eager bf16 model with fp32 masters. Each weight's whole change must agree up to bf16's rounding."""
    step, masters = (
        parallel_step(make_model, make_batch, mesh, optimizer, **options),
        seeded(make_model),
    )
    start, update = copy.deepcopy(masters.state_dict()), optimizer(masters)
    for turn in range(steps):
        batch, model = seeded(make_batch, turn), copy.deepcopy(masters)
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        (loss := model(**batch)).backward()
        for master, parameter in zip(masters.parameters(), model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        norm = nn.utils.clip_grad_norm_(masters.parameters(), options["clip_grad_norm"])
        update.step()
        assert_close(step(batch), loss.detach(), "the loss", rtol=2**-8)
        assert_close(step.grad_norm, norm, "the norm", rtol=2**-6)
    for name, weight in step.full_state_dict().items():
        expected = masters.state_dict()[name]
        assert (weight - expected).norm() <= 2**-4 * (expected - start[name]).norm(), name


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("name", MATRIX)
def test_llama_on_every_mix(name, tied):
    check_row(name, tied)


@pytest.mark.sampled(count=1, keep=["pp2-2"])
@pytest.mark.parametrize(("name", "processes"), [("pp2", 2), ("dp2-pp2", 4), ("dp2-tp2-pp2", 8)])
def test_llama_on_real_processes(name, processes):
    assert (
        script_on_processes("tests.test_pipelines", processes, name, timeout=900).count(
            "matches eager"
        )
        == processes
    )


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_zoo_models_with_dropout(name):
    assert_parity(*zoo.ZOO[name], Mesh(pp=2), steps=2, microbatches=2, rng="exact")


class Chain(nn.Module):
    """Blocks that all use one shared layer, with the first one's output skipping to the end."""

    def __init__(self, blocks=4):
        super().__init__()
        self.shared = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(blocks))
        self.unused = nn.Linear(8, 8)

    def forward(self, x, target):
        outputs = [x]
        for block in self.blocks:
            outputs.append(self.shared(block(outputs[-1])).tanh())
        return nn.functional.mse_loss(outputs[-1] * outputs[1], target)


def rows(count=6):
    return lambda: (torch.randn(count, 8), torch.randn(count, 8))


def compiled(make_model, make_batch, mesh, **options):
    model = make_model()
    program = shardir.export(model, make_batch(), mesh, optimizer=sgd(model), **options)
    shardir.PassManager.parse("auto-parallel").run(program)
    return program


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(pp=4), dict(microbatches=1)),
        (Mesh(pp=4, ranks=[2, 0, 3, 1]), dict(microbatches=3)),
        (Mesh(pp=2), dict(microbatches=5, schedule="interleaved", recompute=["blocks.*"])),
        (Mesh(pp=2, dp=2), dict(microbatches=2, schedule="gpipe", zero=3)),
    ],
)
def test_shared_and_skipping_values(mesh, options):
    names = ["blocks.1", "blocks.2", "blocks.3"]
    step = assert_parity(
        Chain, rows(), mesh, optimizer=adamw, stages=names, clip_grad_norm=0.1, **options
    )
    for rank in range(mesh.size):
        stage, held = mesh.coords(rank)["pp"], step.local_state(rank)
        assert {int(name.split(".")[1]) for name in held if "blocks" in name} == {
            *range(stage, 4, mesh.size_of("pp"))
        }
        assert ("shared.weight" in held) == (stage == 0)


def test_new_shapes_and_evaluation_keep_the_stages():
    make_model = zoo.ZOO["llama"][0]
    step = assert_parity(
        make_model, tokens, Mesh(pp=2), steps=1, microbatches=2, stages=["model.layers.1.mlp"]
    )
    model, batch = make_model(), zoo.text(3, 8)
    model.load_state_dict(step.full_state_dict())
    assert_close(step.evaluate(batch).logits, model.eval()(**batch).logits)
    short = zoo.text(1, 8)
    assert_close(step(short), model.train()(**short).loss)


def test_a_layout_that_changes_between_stages_is_not_gathered():
    def make_model():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    plan, loss = (
        {"0": "colwise", "2": "rowwise"},
        lambda model, batch: model(batch[0]).square().mean(),
    )
    step = assert_parity(make_model, rows(), Mesh(pp=2, tp=2), plan=plan, loss=loss, microbatches=2)
    assert "dist.all_gather" not in str(step.program)


class Scaled(nn.Module):
    def __init__(self, *factors):
        super().__init__()
        self.weight, self.factors = nn.Parameter(torch.zeros(len(factors))), factors

    def forward(self, x):
        return x + (self.weight * torch.tensor(self.factors)).sum()


def trained_once(model, mesh, **options):
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1.0), torch.zeros(2)
    step = shardir.parallelize(model, batch, mesh, optimizer=optimizer, **options)
    step(batch)
    return step


def test_the_gradient_norm_spans_stages():
    model, mesh = nn.Sequential(Scaled(3.0, 4.0), Scaled(12.0)), Mesh(pp=2, tp=2)
    step = trained_once(
        model, mesh, loss=lambda m, x: m(x).mean(), plan={"0.weight": "[tp]"}, clip_grad_norm=100.0
    )
    assert step.grad_norm == 13


def test_accumulation_is_not_rescaled():
    model = nn.Sequential(Scaled(1.0), Scaled(1.0))
    step = trained_once(model, Mesh(pp=2), loss=lambda m, x: m(x).sum(), microbatches=2)
    assert [weight.item() for weight in step.full_state_dict().values()] == [-2, -2]


def test_a_tied_weight_stays_one_through_lazy_init_stages_and_a_checkpoint(tmp_path):
    def make_model():
        return PositionedLlama(2, tied=True)

    step = parallel_step(make_model, tokens, Mesh(pp=2, tp=2), lazy=True, plan="megatron")
    step(tokens())
    step.save(tmp_path / "checkpoint")
    other = parallel_step(make_model, tokens, Mesh(pp=3))
    other.load(tmp_path / "checkpoint")
    weights = other.full_state_dict()
    assert_close(weights, step.full_state_dict(), rtol=0, atol=0)
    assert torch.equal(weights["llama.lm_head.weight"], weights["llama.model.embed_tokens.weight"])


def live_microbatches(program, rank):
    """The most microbatches of which the rank's own program keeps a value from a forward call."""
    ops = list(functions_of(localized(program.module, rank))["step"].body.block.ops)
    calls = [op for op in ops if op.name == "func.call" and "forward" in op.callee.string_value()]
    spans = []
    for call in calls:
        users = [use.operation for result in call.results for use in result.uses]
        kept = [ops.index(user) for user in users if user.name == "func.call" and user not in calls]
        spans.append(range(ops.index(call), max(kept)))
    return max(sum(index in span for span in spans) for index in range(len(ops)))


def test_activations_and_program_size_do_not_grow_with_the_microbatches():
    options = dict(stages=["blocks.1", "blocks.2", "blocks.3"])
    few, many = (
        compiled(Chain, rows(32), Mesh(pp=4), microbatches=count, **options) for count in (4, 32)
    )
    assert [live_microbatches(many, rank) for rank in range(4)] == [4, 3, 2, 1]
    assert (
        live_microbatches(
            compiled(Chain, rows(32), Mesh(pp=4), microbatches=32, schedule="gpipe", **options), 0
        )
        == 32
    )
    assert str(many).count("\n") == str(few).count("\n")
    assert len(str(many)) < 1.05 * len(str(few))


def test_a_compiled_pipeline_goes_through_text_unchanged():
    program = compiled(
        Chain, rows(), Mesh(dp=2, pp=2), microbatches=2, zero=3, recompute=["blocks.*"]
    )
    again = shardir.Program.parse(str(program))
    shardir.PassManager.parse("auto-parallel").run(again)
    assert str(again) == str(program)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (2, dict(stages=["block.2"]), "did you mean 'blocks.2'"),
        (2, dict(stages=["unused"]), "no module that the step runs"),
        (3, dict(stages=["blocks.2", "blocks.1"]), "out of order"),
        (2, dict(stages=["blocks.0"]), "stage 0 would be empty"),
        (3, dict(stages=["blocks.2"]), "makes 2 stages, but pp = 3"),
        (
            2,
            dict(stages=["blocks.1", "blocks.2", "blocks.3"], schedule="1f1b"),
            "schedule='interleaved'",
        ),
        (16, {}, "cannot fill 16 stages"),
    ],
)
def test_bad_stages_are_refused(size, options, message):
    with pytest.raises(ShardirError, match=message):
        compiled(Chain, rows(), Mesh(pp=size), **options)


if __name__ == "__main__":
    for is_tied in (True, False):
        check_row(sys.argv[1], is_tied)
    print(f"rank {os.environ['RANK']} matches eager", flush=True)
