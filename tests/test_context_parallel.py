"""Ring, Ulysses and gathered attention give eager PyTorch's numbers, and split what they promise to."""

from functools import partial

import pytest
import torch
import transformers as hf

import shardir
from shardir import Mesh
from shardir.dialects.aten.attention_masks import Band
from shardir.dialects.dist.types import layout_of
from shardir.passes.cost import estimate, op_seconds
from shardir.passes.cost.attention import seen_share
from tests.launcher import script_on_processes
from tests.masks import MASKS, Masked, masked_batch, small_tiles
from tests.parity import (
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    sgd,
)
from tests.test_masks import decoder, square_tensors, text

METHODS = ["ring", "ulysses", "gather"]


def ops_named(program, name):
    return [op for op in program.module.walk() if op.name == name]


def assert_uses(program, method):
    """Each rank has only its own keys or only its own heads, unless they are gathered."""
    ops = ops_named(program, "aten.attention")
    for op in ops:
        split = [
            any(axis.name == "cp" for factor in dim for axis in factor.axes)
            for dim in layout_of(op.operands[0]).dims
        ]
        assert split[1:3] == [method == "ulysses", method != "ulysses"]
        assert (op.arg("hop") is not None) == (method == "ring")
    assert ops and bool(ops_named(program, "dist.shift")) == (method == "ring")


def check(mask, method, mesh, length, heads=4, groups=2, rows=2, **options):
    options |= {"context_parallel": method, "rng": "exact"}
    with small_tiles():
        step = assert_parity(
            lambda: Masked(mask, heads, groups),
            lambda: masked_batch(rows, length),
            mesh,
            1,
            **options,
        )
    return step.program


@pytest.mark.parametrize(("index", "mask"), list(enumerate(MASKS)), ids=list(MASKS))
def test_the_ring_under_each_mask(index, mask):
    program = check(mask, "ring", Mesh(cp=3), length=(12, 13)[index % 2])
    if mask != "causal and a bias":
        assert_uses(program, "ring")


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["ulysses", "gather"])
@pytest.mark.parametrize(
    "mask", ["window", "documents", "causal and padding", "learned bias", "causal and a bias"]
)
def test_the_other_methods(mask, method):
    assert_uses(check(mask, method, Mesh(cp=2), length=11), method)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "length"), [(2, 12), (3, 13), (4, 12), (4, 5)])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mask", MASKS)
def test_every_mask_by_every_method(mask, method, ranks, length):
    check(mask, method, Mesh(cp=ranks), length)


@pytest.mark.parametrize("mask", ["causal and padding", "learned bias"])
@pytest.mark.parametrize("length", [2, 5])
def test_ranks_without_a_position(mask, length):
    assert_uses(check(mask, "ring", Mesh(cp=4), length), "ring")


@pytest.mark.parametrize(("heads", "groups"), [(3, 3), (6, 1), (1, 1), (6, 2)])
def test_heads_that_do_not_divide(heads, groups):
    assert_uses(check("causal", "ulysses", Mesh(cp=4), 9, heads, groups), "ulysses")


PLAN = {"q": "colwise", "k": "colwise", "v": "colwise", "out": "rowwise"}


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize(
    ("groups", "plan"), [(2, PLAN), (1, {"q": "colwise", "out": "rowwise"})], ids=["gqa", "mqa"]
)
def test_with_split_heads_and_rows(method, groups, plan):
    mesh = Mesh(dp=2, cp=2, tp=2)
    assert_uses(
        check("documents", method, mesh, 7, groups=groups, rows=3, plan=plan, microbatches=2),
        method,
    )


@pytest.mark.parametrize(
    ("method", "extra"), [("ring", "attention_mask"), ("ulysses", "position_ids")]
)
def test_a_decoder_with_stages_and_recomputation(method, extra):
    options = {
        "microbatches": 2,
        "recompute": ["model.layers.1"],
        "zero": 3,
        "context_parallel": method,
    }
    model, mesh = (lambda: decoder(64, sliding_window=8)), Mesh(pp=2, cp=2)
    step = assert_parity(model, lambda: text(12, extra), mesh, steps=1, **options)
    assert_uses(step.program, method)
    assert not square_tensors(step.program, 12)


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("mask", ["window and dropout", "causal and dropout"])
def test_the_backward_drops_what_the_forward_dropped(mask, method):
    """The loss is linear in the values' weight, so it equals that weight times its gradient if the masks agree."""

    def loss(model, batch):
        return (model.attend(*batch) * torch.arange(32).cos()).mean()

    with small_tiles():
        step = parallel_step(
            lambda: Masked(mask),
            batch := lambda: masked_batch(2, 14),
            Mesh(cp=3),
            loss=loss,
            context_parallel=method,
        )
        before = step.full_state_dict()["v.weight"].clone()
        value = step(batch())
    gradient = (before - step.full_state_dict()["v.weight"]) / 0.1
    assert_close((before * gradient).sum(), value, atol=2e-6)


def test_each_hop_and_tile_has_its_own_dropout_mask():
    class Reveal(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(
                *[x[:, None] * n for n in (0, 0, 1)], dropout_p=0.5
            )

    identity = torch.eye(24)[None]
    kept = (
        shardir.parallelize(Reveal(), identity, Mesh(cp=3), context_parallel="ring")(identity)[0, 0]
        != 0
    )
    blocks = {block.numpy().tobytes() for rows in kept.chunk(3) for block in rows.chunk(3, 1)}
    assert len(blocks) == 9 and 0.4 < kept.float().mean() < 0.6


@pytest.mark.parametrize(
    ("method", "mask"),
    [
        ("ring", "documents"),
        ("ring", "window"),
        ("ulysses", "chunks"),
        ("gather", "causal and padding"),
    ],
)
def test_lengths_that_change(method, mask):
    """The second length makes the program symbolic, and the others reuse it."""
    step = parallel_step(
        lambda: Masked(mask), lambda: masked_batch(2, 12), Mesh(cp=3), context_parallel=method
    )
    eager = eager_step(lambda: Masked(mask))
    for length in (12, 14, 18, 7, 25):
        assert_same_steps(step, eager, partial(masked_batch, 2, length), turns=[length])
    assert step.compiles == 2


def test_check_accepts_a_ring():
    model = Masked("documents")
    shardir.check(
        model,
        masked_batch(2, 7),
        Mesh(cp=2),
        optimizer=sgd(model),
        context_parallel="ring",
        steps=1,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "method"), [("causal and padding", "ring"), ("window and dropout", "gather")]
)
def test_under_inductor(mask, method):
    check(mask, method, Mesh(cp=2), 7, backend="inductor")


def test_zero_splits_state_over_cp():
    step = assert_parity(
        lambda: Masked("causal"), lambda: masked_batch(2, 8), Mesh(dp=2, cp=2), 2, adamw, zero=3
    )
    state = step.local_state(0)
    assert state["q.weight"].numel() == state["q.weight.exp_avg"].numel() == 32 * 6 // 4


def compiled(ranks, length, groups=2, window=None, **options):
    sizes = {
        "vocab_size": 256,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_attention_heads": 8,
    }
    config = hf.MistralConfig(
        num_hidden_layers=1, num_key_value_heads=groups, sliding_window=window, **sizes
    )
    with shardir.lazy_init():
        model = hf.MistralForCausalLM(config)
    ids = torch.zeros(1, length, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids, "attention_mask": ids, "use_cache": False}
    program = shardir.export(model, batch, Mesh(cp=ranks), optimizer=sgd(model), plan={}, **options)
    shardir.PassManager.parse("auto-parallel").run(program)
    return program


def test_a_ring_divides_memory_and_causal_work_by_its_ranks():
    def figures(ranks):
        program = compiled(ranks, 65536, context_parallel="ring")
        prediction = estimate(program.module)
        work = sum(
            op_seconds(op, prediction.cluster) for op in ops_named(program, "aten.attention")
        )
        return prediction.memory["activations"], work

    for whole, part in zip(figures(1), figures(16), strict=True):
        assert part <= 1.1 * whole / 16


def test_a_window_leaves_out_the_hops_that_it_hides():
    program = compiled(8, 4096, window=600, context_parallel="ring")
    assert [op.arg("hop") for op in ops_named(program, "aten.attention")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("length", "groups", "method"), [(65536, 8, "ulysses"), (65536, 1, "ring"), (64, 1, "gather")]
)
def test_the_cost_model_chooses(length, groups, method):
    assert_uses(compiled(16 if method == "ring" else 4, length, groups), method)


@pytest.mark.parametrize(
    "band", [Band(), Band(None, 0), Band(-2, 1), Band(3, None), Band(-9, -4), Band(2, 1)], ids=str
)
def test_the_share_of_scores_in_a_band(band):
    lowest, highest = (
        -9 if band.lowest is None else band.lowest,
        9 if band.highest is None else band.highest,
    )
    assert seen_share(band, 7, 5) == torch.ones(7, 5).tril(highest).triu(lowest).sum().item() / 35


def test_the_option_needs_the_axis():
    with pytest.raises(shardir.ShardirError, match=r"context_parallel.*'cp'"):
        shardir.export(Masked("causal"), masked_batch(2, 8), Mesh(dp=2), context_parallel="ring")


def test_on_processes():
    assert script_on_processes("tests.test_context_parallel", 3).count("the methods passed") == 3


if __name__ == "__main__":
    for mask, method, length in [
        ("documents", "ring", 12),
        ("causal and padding", "ring", 7),
        ("window", "ulysses", 7),
    ]:
        assert_uses(check(mask, method, Mesh(cp=3, ranks=[1, 2, 0]), length, zero=1), method)
    print("the methods passed", flush=True)
