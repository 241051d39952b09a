"""Vision-language models train compiled, with any number of images."""

import os
import re
import sys
import traceback
from collections import Counter
from functools import partial, wraps

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers import Trainer, TrainingArguments

import shardir
from shardir import Mesh
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import body_ops
from shardir.eager.live import op_programs
from shardir.interop import trees
from shardir.session.autograd.invocation import Invocation
from shardir.session.own_loop.distribution import session_of
from shardir.session.traces.cache import TraceCache
from tests.launcher import on_ranks
from tests.loops import plain
from tests.parity import (
    assert_close,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.ragged import share_skipped
from tests.test_own_loop import compare
from tests.vision_language import (
    COUNTS,
    IMAGE,
    MODELS,
    llava_next,
    llava_next_batch,
    qwen,
    qwen2,
    qwen3,
    qwen_batch,
    qwen_omni,
    tokens,
)
from tests.zoo import FAST_LINKS

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", ["llava", slow("gemma3")])
def test_parallelize_takes_any_number_of_images(name, monkeypatch):
    make_model, make_batch = MODELS[name]
    mesh = Mesh(dp=2, tp=2)
    step = parallel_step(make_model, partial(make_batch, COUNTS[0]), mesh, plan="megatron")
    eager = eager_step(make_model)
    for counts in COUNTS:
        assert_same_steps(step, eager, partial(make_batch, counts), [0])
    assert step.compiles <= 3 and share_skipped(step) > 0.3
    patches = next(op for op in body_ops(step.program.module) if op.name == "aten.convolution")
    assert "dp" in {axis.name for axis in layout_of(patches.operands[0]).split_axes}
    monkeypatch.setattr(TraceCache, "_trace", None)  # so the next batch must find its trace
    batch = make_batch((1, 2, 2, 0))
    with pytest.raises(ValueError, match="Image features and image tokens do not match"):
        step(batch | {"pixel_values": batch["pixel_values"][:2]})


@pytest.mark.slow
def test_a_shared_prefix_is_shared_in_the_backward_pass_too(packed_runs):
    """Otherwise each weight's gradient would first add up the rows of the prefix."""
    compare(training(qwen_batch, COUNTS[:1]), Mesh(dp=2), qwen)
    module, _ = packed_runs[0]
    sums = (op for op in module.walk() if op.name == "aten.sum_rows")
    assert not [op for op in sums if ".layers.0.mlp" in origin_of(op).module]


def training(make_batch, counts=COUNTS):
    def loop(model):
        optimizer = sgd(model)
        for turn, each in enumerate(counts):
            output = model(**make_batch(each, 24 + turn))
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield output.loss
        yield from (output.logits, *output.image_outputs.pooler_output)

    return loop


def test_qwen_runs_its_products_compiled():
    model = compare(training(qwen_batch, COUNTS[:1]), Mesh(dp=2), partial(qwen, 3), zero=3)
    table = shardir.report_of(model).partition("Program 1")[0]
    assert re.findall(r"(\S+) +Python", table) == ["model)"]
    assert re.findall(r"(\S+) +program", table) == ["model)", "model.visual"]


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [qwen2, qwen3])
def test_other_encoders_are_one_program_too(make_model, monkeypatch):
    model = compare(training(qwen_batch, COUNTS[:2]), make_model=make_model, plan="megatron")
    assert re.findall(r"(\S+) +program \d", shardir.report_of(model)) == ["model)", "model.visual"]
    list(training(qwen_batch, COUNTS[3:])(model))
    before = session_of(model).compiles
    monkeypatch.setattr(op_programs, "_build", None)  # nor does any op between the programs compile
    model(**qwen_batch((0, 2, 1, 2), 30)).loss.backward()
    assert session_of(model).compiles == before


@pytest.mark.slow
def test_an_encoder_that_breaks_after_its_prologue_calls_each_layer_once():
    def make_model():
        model = qwen()
        model.seen = seen = []
        patches = model.model.visual.patch_embed
        patches.register_forward_hook(lambda _, __, out: seen.append(out.sum().item() > 0))
        return model

    model = compare(training(qwen_batch, COUNTS[:2]), Mesh(dp=2), make_model)
    assert len(model.seen) == 2
    assert re.search(r"visual\.blocks\.\{0-1\} +program", shardir.report_of(model))


@pytest.mark.slow
def test_a_patched_encoder_has_no_prologue(monkeypatch):
    encoder = type(qwen().model.visual)
    stock = encoder.forward

    @wraps(stock)
    def backwards(self, pixels, grid_thw, **options):
        return stock(self, pixels, grid_thw.flip(0), **options)

    monkeypatch.setattr(encoder, "forward", backwards)
    compare(training(qwen_batch, COUNTS[:1]), Mesh(dp=2), qwen)


@pytest.mark.slow
def test_two_steps_in_bf16():
    model = shardir.distribute(seeded(qwen), Mesh(dp=2), precision="bf16")
    batch = qwen_batch(COUNTS[0])
    torch.testing.assert_close(
        plain(model(**batch).loss).float(), seeded(qwen)(**batch).loss, rtol=0.02, atol=0
    )
    assert re.search(r"model\) +program", shardir.report_of(model))


@pytest.mark.slow
def test_an_image_of_one_token_leaves_the_sizes_open():
    def batch_with(*sizes):
        batch = tokens([[height * width // 4] for height, width in sizes], 24)
        grid = torch.tensor([(1, *size) for size in sizes])
        pixels = torch.randn(int(grid.prod(1).sum()), 24)
        types = (batch["input_ids"] == IMAGE).int()
        return batch | dict(image_grid_thw=grid, pixel_values=pixels, mm_token_type_ids=types)

    model = shardir.distribute(seeded(qwen), Mesh(dp=2))
    for sizes in ([(4, 6), (6, 4)], [(2, 2)], [(4, 4), (2, 4)], [(6, 6), (4, 4), (6, 4)]):
        model(**batch_with(*sizes)).loss.backward()
    before = session_of(model).compiles
    model(**batch_with((4, 10), (6, 4))).loss.backward()
    assert session_of(model).compiles == before


@pytest.mark.slow
def test_an_encoder_takes_the_windows_that_it_is_given():
    def make_batch(*sizes):
        batch = qwen_batch(*sizes)
        patches = len(batch["pixel_values"])
        return batch | {"image_cu_seqlens": torch.tensor([0, 4, patches], dtype=torch.int32)}

    compare(training(make_batch, COUNTS[:1]), Mesh(dp=2), qwen)


@pytest.mark.slow
def test_sizes_that_do_not_suit_the_pixels_raise_as_on_one_device():
    model = shardir.distribute(seeded(qwen), Mesh(dp=2))
    batch = qwen_batch(COUNTS[0])
    for grid in ([(1, 3, 4), (1, 7, 4)], [(1, 4, 4), (1, 4, 4)]):
        for each in (seeded(qwen), model):
            with pytest.raises(RuntimeError, match="is invalid for input of size"):
                each(**batch | {"image_grid_thw": torch.tensor(grid)})
    assert_close(model(**batch).loss, seeded(qwen)(**batch).loss)


class Flops(TorchDispatchMode):
    """Counts the FLOPs on shards, by whether a call's program runs them.

    A product counts as it does for torch, and any other op one FLOP for each element that it makes.
    """

    IN_PROGRAM = (Invocation.forward.__code__, Invocation.backward.__code__)

    def __init__(self):
        super().__init__()
        self.by_compiled = Counter()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if any(kind.__module__.startswith("shardir.") for kind in types):
            return NotImplemented  # a live tensor's ops on its shards come back here
        results = kernel(*args, **(kwargs or {}))
        if count := flop_registry.get(kernel.overloadpacket):
            flops = count(*args, **(kwargs or {}), out_val=results)
        else:
            flops = 0 if kernel.is_view else sum(x.numel() for x in trees.tensors_in(results))
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self.by_compiled[any(frame.f_code in self.IN_PROGRAM for frame in frames)] += flops
        return results


def counting_flops(rank):
    model = shardir.distribute(seeded(qwen), Mesh(dp=2))
    batch = qwen_batch((1, 2, 0, 1))
    model(**batch).loss.backward()
    model.zero_grad()
    with Flops() as flops:
        model(**batch).loss.backward()
    print(flops.by_compiled)
    assert flops.by_compiled[False] and flops.by_compiled[True] > 0.9 * flops.by_compiled.total()


@pytest.mark.slow
def test_qwen_runs_nine_tenths_of_its_flops_compiled():
    """The simulator's ranks would run in threads, which a dispatch mode does not follow."""
    print(on_ranks(counting_flops).output)


@pytest.mark.slow
def test_positions_that_need_more_arguments_are_those_of_the_images():
    def make_batch(*sizes):
        batch = qwen_batch(*sizes)
        del batch["mm_token_type_ids"]
        return batch

    model = compare(training(make_batch, COUNTS[:1]), Mesh(dp=2), qwen_omni)
    assert re.search(r"model\) +program", shardir.report_of(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options",
    [dict(plan="megatron", zero=3), dict(mesh=Mesh(dp=2), memory_limit="1MB")],
    ids=["tp", "limit"],
)
def test_a_new_count_of_images_compiles_nothing_in_an_own_loop(name, options):
    make_model, make_batch = MODELS[name]
    model = compare(training(make_batch), make_model=make_model, **options)
    before = session_of(model).compiles
    list(training(make_batch, [(0, 2, 1, 0), (1, 0, 0, 0)])(model))
    assert session_of(model).compiles == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(mesh=Mesh(dp=2), microbatches=2, zero=2),
        dict(mesh=Mesh(pp=2)),
        dict(mesh=Mesh(cp=2), recompute="*.layers.*"),
        dict(mesh=Mesh(dp=3), memory_limit="1MB"),
        dict(mesh=Mesh(dp=2, tp=2), cluster=FAST_LINKS),
    ],
    ids=["microbatches", "pp", "cp", "limit", "auto"],
)
def test_llava_under_options(options):
    make_model, make_batch = MODELS["llava"]
    step = parallel_step(make_model, partial(make_batch, (1, 1, 1, 1)), **options)
    eager = eager_step(make_model)
    for counts in [(1, 1, 1, 1), *COUNTS[1:3]]:
        assert_same_steps(step, eager, partial(make_batch, counts), [0])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_generation_and_a_checkpoint(name, tmp_path):
    make_model, make_batch = MODELS[name]

    def loop(model):
        yield from training(make_batch, COUNTS[:1])(model)
        if session_of(model):
            shardir.save(tmp_path, model)
            model = shardir.distribute(make_model(), Mesh(tp=2), plan="megatron")
            shardir.load(tmp_path, model)
        prompt = seeded(partial(make_batch, (1,), 9))
        del prompt["labels"]
        yield model.eval().generate(**prompt, max_new_tokens=3, use_cache=True, pad_token_id=0)

    compare(loop, Mesh(dp=2), make_model, zero=3)


def own_rows(batch, counts, rank):
    """Returns what a rank's own collator would make of its two examples."""
    first, last = sum(counts[: 2 * rank]), sum(counts[: 2 * rank + 2])
    is_text = lambda key: not key.startswith(("pixel", "image"))  # noqa: E731
    own = {key: rows[2 * rank :][:2] for key, rows in batch.items() if is_text(key)}
    if last > first and "image_sizes" in batch:
        own["image_sizes"] = batch["image_sizes"][first:last]
    if last > first and "image_grid_thw" in batch:
        own["image_grid_thw"] = batch["image_grid_thw"][first:last]
        first, last = (batch["image_grid_thw"][:end].prod(1).sum() for end in (first, last))
    return own | ({"pixel_values": batch["pixel_values"][first:last]} if last > first else {})


def with_local_batches(rank, name):
    make_model, make_batch = MODELS[name]
    eager = eager_step(make_model)
    model = shardir.distribute(seeded(make_model), Mesh(dp=2), local=True)
    optimizer = sgd(model)
    for counts in [*COUNTS, (2, 1, 1, 0)]:
        batch = seeded(partial(make_batch, counts))
        logits = eager.model(**batch).logits.detach()
        output = model(**own_rows(batch, counts, int(os.environ["RANK"])))
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_close(plain(output.loss), eager(batch))
    assert_close(plain(output.logits), logits[2 * rank :][:2])
    assert_close(list(map(plain, model.parameters())), list(map(plain, eager.model.parameters())))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_some_processes_have_no_images(name):
    on_ranks(with_local_batches, name)


def with_local_prompts(rank, name):
    make_model, make_batch = MODELS[name]
    eager = seeded(make_model).eval()
    model = shardir.distribute(seeded(make_model).eval(), Mesh(dp=2), local=True)
    for counts in [(0, 0, 1, 1), (1, 0, 2, 1)]:
        own = own_rows(seeded(partial(make_batch, counts)), counts, rank)
        del own["labels"]
        settings = dict(max_new_tokens=2, use_cache=True, pad_token_id=0)
        assert_close(model.generate(**own, **settings), eager.generate(**own, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_process_generates_from_its_own_images(name):
    on_ranks(with_local_prompts, name)


def with_images_of_other_sizes(rank):
    eager = seeded(llava_next)
    model = shardir.distribute(seeded(llava_next), Mesh(dp=2), local=True)
    for widths in [(1, 1, 2, 1), (0, 0, 1, 2)]:
        batch = seeded(partial(llava_next_batch, widths))
        own = own_rows(batch, list(map(bool, widths)), rank)
        if most := max(widths[2 * rank :][:2]):
            own["pixel_values"] = own["pixel_values"][:, : 1 + most]
        output, expected = model(**own), eager(**batch)
        assert_close(plain(output.loss), expected.loss)
        assert_close(plain(output.logits), expected.logits[2 * rank :][:2])


@pytest.mark.slow
def test_each_process_pads_its_images_to_its_own_largest():
    on_ranks(with_images_of_other_sizes)


@pytest.mark.slow
def test_a_step_takes_local_batches_without_images():
    make_model, make_batch = MODELS["llava"]
    step = parallel_step(make_model, partial(make_batch, COUNTS[2]), Mesh(dp=2))
    eager = eager_step(make_model)
    for counts in COUNTS[1:4]:
        batch = make_batch(counts)
        own = [own_rows(batch, counts, at) for at in (0, 1)]
        assert_close(step(own, local=True, pad={"pixel_values": 0}), eager(batch))
    assert_close(step.full_state_dict(), dict(eager.full_state_dict()))


@pytest.mark.slow
def test_qwen_on_more_ranks_than_it_has_heads():
    compare(training(qwen_batch, COUNTS[:1]), Mesh(tp=4), qwen, plan="megatron")


@pytest.mark.slow
def test_qwen_with_adapters_and_checkpointing():
    import peft

    def make_model():
        model = qwen()
        model.activation_checkpointing_enable()
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    model = compare(training(qwen_batch, COUNTS[:2]), Mesh(dp=2), make_model, zero=3)
    assert re.search(r"base_model\.model +program", shardir.report_of(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava", "qwen"])
def test_a_trainer_gives_its_stock_result(name, tmp_path):
    make_model, make_batch = MODELS[name]
    weights = []
    for mesh in (None, Mesh(dp=2)):
        quiet = dict(report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True)
        sizes = dict(max_steps=3, per_device_train_batch_size=2 if mesh else 4, learning_rate=0.1)
        arguments = TrainingArguments(tmp_path, optim="sgd", **quiet, **sizes)
        trainer = Trainer(
            seeded(make_model),
            arguments,
            train_dataset=[(0, 1, 2, 0)[index % 4] for index in range(12)],
            data_collator=lambda counts: seeded(partial(make_batch, counts)),
        )
        if mesh:
            shardir.distribute_trainer(trainer, mesh)
        trainer.train()
        weights.append(list(map(plain, trainer.model.parameters())))
    assert_close(*weights)
