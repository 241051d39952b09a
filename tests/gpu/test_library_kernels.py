"""Where transformers or TRL has PyTorch code beside a GPU kernel, shardir's tensors get the PyTorch code."""

import copy
import sys
from types import MethodType, SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

import shardir
from shardir import Mesh, ShardirError
from shardir.session.traces.forward_source import SourceForward
from shardir.session.traces.source import SourceModel
from tests.gpu.hub_kernels import launch, mocked_hub
from tests.gpu.test_device import Through, assert_as_eager, rows
from tests.parity import Eager, assert_close, assert_same_steps, seeded, sgd

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    seeded(lambda: LlamaForCausalLM(config)).save_pretrained(
        path := tmp_path_factory.mktemp("llama")
    )
    return path


@pytest.fixture
def launches():
    with mocked_hub() as counter:
        yield counter


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder).cuda().train()


def with_lora(model):
    return seeded(lambda: get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))).train()


def tokens():
    ids = torch.randint(32, (4, 6)).cuda()
    return {"input_ids": ids, "labels": ids}


def assert_no_launch(launches, run):
    launches.clear()
    result = run()
    assert not launches
    return result


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["plain", "peft"])
def test_a_distributed_model_stays_compiled_through_changes_of_mode(folder, launches, caplog, wrap):
    model, eager = shardir.distribute(wrap(load(folder)), Mesh(tp=2)), wrap(load(folder))
    for turn in range(2):
        assert_same_steps(
            Eager(model.train(), sgd(model)), Eager(eager.train(), sgd(eager)), tokens, [turn]
        )
        assert launches.keys() == {
            "LigerRMSNorm",
            "Silu",
            "apply_rotary_transformers",
        }  # by the eager model
        with torch.no_grad():
            batch = tokens()
            assert_close(
                assert_no_launch(launches, lambda batch=batch: model.eval()(**batch).loss),
                eager.eval()(**batch).loss,
            )
    assert "op by op" not in caplog.text


def test_swapping_the_kernels_in_again_needs_no_new_trace(folder, launches, monkeypatch):
    def both_modes():
        model.train()(**tokens()).loss.backward()
        with torch.no_grad():
            model.eval()(**tokens())

    model = shardir.distribute(load(folder), Mesh(dp=2))
    both_modes()
    both_modes()
    monkeypatch.delattr(SourceForward, "trace")
    monkeypatch.delattr(SourceModel, "trace")
    assert_no_launch(launches, both_modes)


def test_generation_takes_the_reference_code(folder, launches):
    model, eager = shardir.distribute(load(folder), Mesh(tp=2)).eval(), load(folder).eval()
    prompt = tokens()["input_ids"]
    generated = assert_no_launch(launches, lambda: model.generate(prompt, max_new_tokens=2))
    assert torch.equal(generated, eager.generate(prompt, max_new_tokens=2))


def test_a_step_with_a_reference_model(folder, launches):
    reference = load(folder).eval().requires_grad_(False)

    def loss(model, batch):
        output = model(**batch)
        return output.loss + (output.logits - 2 * reference(**batch).logits).square().mean()

    model, eager = load(folder), load(folder)
    step = shardir.parallelize(model, tokens(), Mesh(dp=2), optimizer=sgd(model), loss=loss)
    assert not launches
    assert_same_steps(step, Eager(eager, sgd(eager), loss), tokens, range(1))
    assert_close(step.evaluate(batch := tokens()).loss, eager.eval()(**batch).loss)
    model.eval().train()
    assert_no_launch(launches, lambda: step(batch))
    assert step.compiles == 2


def test_op_by_op_takes_the_reference_code_in_both_passes(folder, launches, caplog):
    def make():
        model = load(folder)
        model.gradient_checkpointing_enable()
        model.lm_head.register_forward_hook(lambda _, args, out: out if out.sum() < 1e9 else None)
        return model

    model, eager = shardir.distribute(make(), Mesh(tp=2)), make()
    assert_same_steps(Eager(model, sgd(model)), Eager(eager, sgd(eager)), tokens, range(1))
    assert_no_launch(launches, lambda: copy.deepcopy(model)(**tokens()).loss.backward())
    assert "op by op" in caplog.text


def test_a_users_own_forward_is_kept(folder, launches):
    def make():
        model = load(folder)
        model.model.norm.forward = MethodType(
            lambda norm, x: x * norm.weight * 30, model.model.norm
        )
        return model

    batch = tokens()
    assert_close(shardir.distribute(make(), Mesh(dp=2))(**batch).loss, make()(**batch).loss)


@pytest.fixture
def scan(monkeypatch):
    """A function that transformers takes from the package `mamba_ssm`, where that is installed."""

    def kernel(x, seq_idx=None):
        launch("scan", x)
        return x.cumsum(1)

    monkeypatch.setitem(sys.modules, "mamba_ssm", SimpleNamespace(scan=kernel))
    return use_kernel_func_from_hub_with_fallback("scan", "mamba_ssm")(
        lambda x, seq_idx=None: x.cumsum(1)
    )


def test_an_installed_package_gives_way_with_a_remark(scan, caplog):
    assert_as_eager(lambda: Through(lambda y: scan(y)))
    assert caplog.text.count("scan runs as transformers' PyTorch code") == 1


def test_packed_sequences_do_not_get_code_that_would_mix_them(scan):
    with pytest.raises(ShardirError, match="needs a tensor's address"):
        shardir.parallelize(Through(lambda y: scan(y, seq_idx=y.long())), rows(), Mesh(dp=2))


def test_trls_log_probabilities_take_the_reference_code(monkeypatch):
    from trl.trainer import utils

    def log_probabilities(y):
        return utils.selective_log_softmax(y, torch.ones(8, dtype=torch.int64, device=y.device))

    batch, layer = rows(), seeded(lambda: torch.nn.Linear(8, 8)).cuda()
    expected = log_probabilities(layer(batch))
    monkeypatch.setattr(utils, "is_triton_available", lambda: True)
    monkeypatch.setattr(
        utils, "_fused_logprob_entropy", lambda *_, **__: ("the kernel", None), raising=False
    )
    assert_close(
        shardir.parallelize(seeded(lambda: Through(log_probabilities)), batch, Mesh(dp=2))(batch),
        expected.square().mean(),
    )
    assert_close(log_probabilities(shardir.distribute(layer, Mesh(dp=2))(batch)), expected)
    assert log_probabilities(batch) == "the kernel"
