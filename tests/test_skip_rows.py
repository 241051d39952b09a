"""Real models on real batches: the one-device result, for about the least work that can give it."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import shardir
from shardir import Mesh, PassManager, Program, Step
from shardir.backend.kernels.attention.masked import KnownMasks
from shardir.dialects.module import row_plan_of
from shardir.passes.cost import estimate
from shardir.session.own_loop.distribution import session_of
from tests.launcher import on_processes
from tests.parity import assert_close, assert_parity, eager_step, parallel_step, seeded, sgd
from tests.ragged import conversations, flops_of, share_skipped

pytestmark = pytest.mark.filterwarnings("error:every row will be computed")

VOCABULARY = 64
SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
GQA = dict(num_key_value_heads=2, head_dim=8)


def build(kind, auto=hf.AutoModelForCausalLM, attention=None, dropout=0.0, **changes):
    config = hf.AutoConfig.for_model(kind, **SIZES | changes)
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    return auto.from_config(config, attn_implementation=attention)


llama = partial(build, "llama", **GQA)
DECODERS = {
    "llama": llama,
    "written out": partial(llama, attention="eager"),
    "mistral": partial(build, "mistral", sliding_window=9, **GQA),
    "gemma2": partial(build, "gemma2", sliding_window=9, **GQA),
    "gemma3": partial(build, "gemma3_text", sliding_window=9, **GQA),
    "qwen3": partial(build, "qwen3", **GQA),
    "phi3": partial(build, "phi3"),
    "gpt2": partial(build, "gpt2"),
    "neox": partial(build, "gpt_neox"),
    "opt": partial(build, "opt", ffn_dim=48, word_embed_proj_dim=32),
    "falcon": partial(build, "falcon", alibi=True),
    "bloom": partial(build, "bloom"),
    "mpt": partial(build, "mpt"),
}
pairs = partial(conversations, 3, 2)


def least_flops(model, batch):
    """For a decoder: the layers on each distinct prefix that has a label after it, and the head on each label."""
    ids, labelled = batch["input_ids"], batch["labels"][:, 1:] != -100
    prefixes = {
        tuple(row[: end + 1].tolist())
        for row, mask, labels in zip(ids, batch["attention_mask"], labelled, strict=True)
        for end in range(int(labels.nonzero().max()) + 1)
        if mask[end]
    }
    dense = flops_of(lambda: model(**batch).loss.backward()) / ids.numel()
    head = 6 * model.get_output_embeddings().weight.numel()
    return (dense - head) * len(prefixes) + head * int(labelled.sum())


@pytest.mark.sampled(count=3, keep=["llama", "bloom"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_does_about_the_least_work(name):
    step = assert_parity(DECODERS[name], pairs, Mesh(dp=1), steps=2)
    for make_batch in (pairs, partial(conversations, 6, left=True)):
        batch = seeded(make_batch, 7)
        assert flops_of(partial(step, batch)) < 1.05 * least_flops(DECODERS[name](), batch)
    assert step.compiles == 1


def classified():
    return conversations(6) | {"labels": torch.randint(2, (6,))}


def translated():
    labels = torch.randint(3, VOCABULARY, (6, 12))
    labels[torch.arange(12) >= torch.randint(3, 8, (6, 1))] = -100
    return conversations(6) | {"labels": labels}


SEQ2SEQ = partial(build, auto=hf.AutoModelForSeq2SeqLM, decoder_start_token_id=0)
CLASSIFIER = partial(build, auto=hf.AutoModelForSequenceClassification)
OTHERS = {
    "masked words": (partial(build, "bert", hf.AutoModelForMaskedLM), partial(conversations, 6)),
    "first token": (partial(CLASSIFIER, "roberta"), classified),
    "last token": (partial(CLASSIFIER, "llama", **GQA), classified),
    "t5": (partial(SEQ2SEQ, "t5", d_kv=8, d_ff=48, num_decoder_layers=2), translated),
    "bart": (
        partial(SEQ2SEQ, "bart", decoder_layers=1, encoder_ffn_dim=48, decoder_ffn_dim=48),
        translated,
    ),
}


@pytest.mark.sampled(count=2, keep=["last token"])
@pytest.mark.parametrize("name", OTHERS)
def test_other_models_compute_no_padding(name):
    make_model, make_batch = OTHERS[name]
    step = assert_parity(make_model, make_batch, Mesh(dp=1), steps=2)
    batch = seeded(make_batch, 7)
    dense = flops_of(lambda: make_model()(**batch).loss.backward())
    assert flops_of(partial(step, batch)) < 1.05 * dense * batch["attention_mask"].float().mean()


mixtral = partial(build, "mixtral", num_local_experts=4, **GQA)
PLACEMENTS = {
    "zero": (llama, Mesh(dp=3), dict(zero=3, recompute=["model.layers.*"])),
    "tp": (llama, Mesh(dp=2, tp=2), dict(plan="megatron", sequence_parallel=True)),
    "ring": (llama, Mesh(cp=2), dict(context_parallel="ring")),
    "ulysses": (llama, Mesh(dp=2, cp=2), dict(context_parallel="ulysses")),
    "stages": (llama, Mesh(pp=2), dict(microbatches=3)),
    "tiles": (llama, Mesh(dp=2), dict(tiles=2)),
    "sinks": (partial(build, "gpt_oss", num_local_experts=4, **GQA), Mesh(dp=2), {}),
    "experts": (mixtral, Mesh(ep=2), {}),
    "dropout": (partial(build, "gpt2", dropout=0.1), Mesh(dp=2), dict(rng="exact")),
    "inductor": (llama, Mesh(dp=1), dict(backend="inductor")),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("ring", "stages") else pytest.mark.slow)
        for name in PLACEMENTS
    ],
)
def test_it_goes_with_every_placement(name, packed_runs):
    make_model, mesh, options = PLACEMENTS[name]
    step = assert_parity(make_model, pairs, mesh, **options)
    assert len(packed_runs) == 3 and len({id(module) for module, _ in packed_runs}) == 1
    assert share_skipped(step) > 0.4


def test_all_layers_share_the_offsets_of_their_attention(monkeypatch):
    step = parallel_step(partial(llama, num_hidden_layers=3), pairs, Mesh(dp=1))
    step(pairs())
    made, make = [], KnownMasks.__init__
    monkeypatch.setattr(KnownMasks, "__init__", lambda *args: made.append(make(*args)))
    step(pairs())
    assert len(made) == 1


def test_ranks_get_equal_work(packed_runs):
    def sorted_by_length():
        ids = torch.randint(3, VOCABULARY, (8, 32))
        mask = torch.arange(32) < torch.tensor([32, 30, 28, 26, 8, 6, 4, 2])[:, None]
        return {"input_ids": ids * mask, "labels": ids.where(mask, -100)}

    assert_parity(llama, sorted_by_length, Mesh(dp=2), steps=1)
    ((_, counts),) = packed_runs
    assert [each["rows0"] for each in counts] == [64, 64]


def test_one_row_of_documents_is_split_by_document(packed_runs):
    def documents():
        ids = torch.randint(3, VOCABULARY, (1, 40))
        places = torch.cat([torch.arange(length) for length in (13, 7, 12, 8)])[None]
        return {"input_ids": ids, "position_ids": places, "labels": ids.where(places > 0, -100)}

    assert_parity(partial(llama, use_cache=False), documents, Mesh(dp=2), steps=1)
    ((_, counts),) = packed_runs
    assert [each["rows0"] for each in counts] == [20, 20]


def test_a_full_batch_and_the_option_keep_the_dense_form(packed_runs):
    def full():
        ids = torch.randint(3, VOCABULARY, (4, 8))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    assert share_skipped(assert_parity(llama, full, Mesh(dp=2), steps=1)) == 0
    step = assert_parity(llama, pairs, Mesh(dp=2), steps=1, skip_rows=False)
    assert "skip_rows=False" in step.report() and "Rows skipped" not in step.report()
    assert not packed_runs


def test_a_batch_can_still_be_resized():
    batch = seeded(pairs)
    parallel_step(llama, pairs, Mesh(dp=1))(batch)
    assert all(value.resize_(12, 32).shape == (12, 32) for value in batch.values())


def test_the_report_names_what_keeps_rows():
    def pooled(model, batch):
        hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        return hidden.cumsum(1)[:, 3].square().mean()

    report = parallel_step(llama, partial(conversations, 6), Mesh(dp=1), loss=pooled).report()
    assert "0% of the products' work on the example batch; aten.cumsum (" in report
    assert "test_skip_rows.py" in report and "reads every position" in report


def test_an_accuracy_needs_the_rows_of_its_mask():
    def step_with(is_right):
        def loss(model, batch):
            output, labels = model(**batch), batch["labels"][:, 1:]
            right = is_right(output.logits[:, :-1].argmax(-1), labels).sum()
            return output.loss, {"right": right}

        step, batch = parallel_step(llama, pairs, Mesh(dp=1), loss=loss), seeded(pairs)
        step(batch)
        assert step.metrics["right"] == loss(seeded(llama), batch)[1]["right"]
        return step

    masked = step_with(lambda guesses, labels: (guesses % 2 == labels % 2) & (labels != -100))
    unmasked = step_with(lambda guesses, labels: guesses % 2 == labels % 2)
    assert share_skipped(masked) > share_skipped(unmasked) + 0.1
    assert "reads every position" in unmasked.report()
    assert "reads every position" not in masked.report()


def test_a_nan_in_a_row_that_is_not_needed_does_not_spread():
    def poisoned():
        model = llama()
        model.model.embed_tokens.weight.data[0] = torch.nan
        return model

    batch = seeded(pairs)
    assert_close(parallel_step(poisoned, pairs, Mesh(dp=2))(batch), eager_step(llama)(batch))


def test_a_nan_that_the_loss_looks_at_is_there():
    def with_a_metric(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        sums = F.cross_entropy(logits.mT, batch["labels"], reduction="none").sum(1)
        counts = (batch["labels"] != -100).sum(1)
        return sums.sum() / counts.sum(), {"by example": (sums.detach() / counts).nanmean()}

    def one_without_labels():
        batch = conversations(6)
        batch["labels"][1] = -100
        return batch

    batch = seeded(one_without_labels)
    step = parallel_step(llama, one_without_labels, Mesh(dp=1), loss=with_a_metric)
    step(batch)
    assert_close(step.metrics["by example"], with_a_metric(seeded(llama), batch)[1]["by example"])


def test_a_nan_in_one_example_does_not_reach_the_others(packed_runs):
    def poisoned():
        model = llama()
        model.model.embed_tokens.weight.data[2] = torch.nan
        return model

    def scored(model, batch):
        hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        scores = hidden.sum(-1).masked_fill(batch["attention_mask"] == 0, 0).sum(1)
        return model.lm_head.weight.sum(), {"scores": scores.detach()}

    batch = seeded(partial(conversations, 6))
    batch["input_ids"][1, 2] = 2
    step = parallel_step(poisoned, partial(conversations, 6), Mesh(dp=1), loss=scored)
    step(batch)
    expected = scored(seeded(poisoned), batch)[1]["scores"]
    assert packed_runs and expected.isnan().tolist() == [False, True] + [False] * 4
    assert_close(step.metrics["scores"].nan_to_num(), expected.nan_to_num())


def test_a_memory_limit_holds_with_every_row_needed(packed_runs):
    wide = partial(llama, vocab_size=4096)
    dense = estimate(parallel_step(wide, pairs, Mesh(dp=2)).program.module).peak_bytes
    assert_parity(wide, pairs, Mesh(dp=2), steps=1, memory_limit=int(0.7 * dense))
    ((module, _),) = packed_runs
    assert estimate(module).peak_bytes <= 0.7 * dense
    assert "dist.symbol rows0 {example = 96, min = 2, max = 96}" in str(Program(module))


def test_a_packed_program_runs_from_its_text():
    model, eager = seeded(llama), eager_step(llama)
    program = shardir.export(model, pairs(), Mesh(dp=2), optimizer=sgd(model))
    text = str(PassManager("auto-parallel{skip_rows=true}").run(program))
    assert row_plan_of(Program.parse(text).module) and str(Program.parse(text)) == text
    step = Step(Program.parse(text), state=model.state_dict())
    full = torch.randint(3, VOCABULARY, (6, 32))
    for batch in (pairs(), {"input_ids": full, "attention_mask": full.sign(), "labels": full}):
        assert_close(step(batch), eager(batch))
    assert_close(step.full_state_dict(), dict(eager.full_state_dict()))


def test_ranks_that_bring_their_own_rows_share_them_out(packed_runs):
    step, eager = parallel_step(llama, pairs, Mesh(dp=2)), eager_step(llama)
    for seed in range(2):
        batch = seeded(pairs, seed)
        short = int(batch["attention_mask"][2:].sum(1).max())
        own = [{k: v[:2] for k, v in batch.items()}, {k: v[2:, :short] for k, v in batch.items()}]
        assert_close(step(own, local=True), eager(batch))
    assert len(packed_runs) == 2


def loops(make_model, mesh, **options):
    """A distributed model and an ordinary one, each with its optimizer."""
    ours, theirs = shardir.distribute(seeded(make_model), mesh, **options), seeded(make_model)
    return [(model, torch.optim.AdamW(model.parameters(), eps=1e-3)) for model in (ours, theirs)]


def train(model, optimizer, batch, extra=lambda output: 0):
    output = model(**batch)
    (output.loss + extra(output)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return output


def check_logits_after_the_update(mesh):
    ours, theirs = loops(llama, mesh, zero=3)
    batch = seeded(pairs)
    expected = train(*theirs, batch)
    output = train(*ours, batch)
    train(*ours, batch)
    batch["input_ids"].fill_(5)
    assert "LiveTensor" in repr(output.logits)
    assert_close(output.logits.full_tensor(), expected.logits.detach())
    keys = [each.past_key_values.layers[1].keys for each in (output, expected)]
    assert_close(keys[0].full_tensor(), keys[1].detach())


def test_logits_that_were_left_out_are_those_of_their_call(packed_runs):
    check_logits_after_the_update(Mesh(dp=2))
    assert len(packed_runs) == 2


def test_the_same_on_two_processes():
    on_processes(check_logits_after_the_update, Mesh(dp=2))


def test_an_output_that_is_dropped_frees_the_weights_that_it_kept(monkeypatch):
    copies = []

    def noting(tensor):
        copies.append(weakref.ref(copied := tensor.clone()))
        return copied

    monkeypatch.setattr("shardir.session.autograd.left_out.lazy_clone", noting)
    model = shardir.distribute(llama(), Mesh(dp=2))
    loss = model(**pairs()).loss
    assert loss.requires_grad and copies and not any(copied() is not None for copied in copies)


def test_a_loop_that_keeps_reading_its_logits_gets_them_at_once(packed_runs):
    ours, theirs = loops(llama, Mesh(dp=2))
    for seed in range(5):
        batch = seeded(partial(conversations, 6), seed)
        extra = lambda output: output.logits.square().mean() * (seed == 1)  # noqa: B023, E731
        outputs = [train(*loop, batch, extra if seed else lambda _: 0) for loop in (ours, theirs)]
        assert_close(outputs[0].logits.full_tensor(), outputs[1].logits.detach())
    assert len(packed_runs) == 2
    weights = {
        name: value.full_tensor()
        for name, value in ours[0].state_dict().items()
        if "proj" in name and hasattr(value, "full_tensor")
    }
    assert weights
    assert_close(weights, {name: theirs[0].state_dict()[name] for name in weights})


def test_a_loop_that_stops_reading_its_logits_skips_rows_again(packed_runs):
    model, batch = shardir.distribute(llama(), Mesh(dp=1)), conversations(6)
    for call in range(20):
        output = model(**batch)
        if call < 2:
            output.logits.sum().item()
    defers = [module is packed_runs[0][0] for module, _ in packed_runs]
    assert defers == [True] * 2 + [False] * 16 + [True] * 2


def test_a_frozen_model_and_generate_compute_a_prompt_once():
    model = seeded(llama).eval().requires_grad_(False)
    ours = shardir.distribute(copy.deepcopy(model), Mesh(dp=1))
    prompts = seeded(partial(conversations, 2, left=True))
    prompts = {
        name: prompts[name].repeat_interleave(4, 0) for name in ("input_ids", "attention_mask")
    }
    for call in (
        lambda model: model(**prompts).logits,
        lambda model: model.generate(**prompts, max_new_tokens=2, do_sample=False),
    ):
        assert_close(call(ours), call(model))
        assert flops_of(partial(call, ours)) < 0.3 * flops_of(partial(call, model))


def test_dropout_keeps_the_rows_of_a_call_that_may_run_again(packed_runs):
    model = shardir.distribute(build("gpt2", dropout=0.1), Mesh(dp=1))
    model(**pairs()).loss.backward()
    assert not packed_runs and session_of(model).compiles == 1


def test_a_loss_of_ones_own_skips_answers_without_advantage():
    def policy_loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        log_p = -F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return -(log_p.sum(1) * batch["advantages"]).mean()

    def scored(advantages=(1.0, -1, 0, 0, 0, 0)):
        return pairs() | {"advantages": torch.tensor(advantages)}

    step = assert_parity(llama, scored, Mesh(dp=1), steps=1, loss=policy_loss)
    batch = seeded(scored)
    first_pair = {name: value[:2] for name, value in batch.items() if name != "advantages"}
    assert flops_of(partial(step, batch)) < 1.05 * least_flops(llama(), first_pair)
