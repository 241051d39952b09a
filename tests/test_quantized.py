"""Quantized frozen weights of bitsandbytes and torchao, beside eager PyTorch."""

import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from xdsl.ir import OpResult

import shardir
from shardir import Mesh, ShardirError
from shardir.checkpoint.deferred import DeferredRead
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops
from shardir.frontend.tracing.model_tensors import tensors_in
from shardir.frontend.tracing.unread import quantized_together
from shardir.passes.cost import estimate
from tests import quantized
from tests.launcher import script_on_processes
from tests.parity import assert_close, eager_step, parallel_step, seeded
from tests.quantized import KINDS, Blocks, plain, quantized_linear, rows, sgd

SPLITS = {
    "zero3": (Mesh(dp=2), dict(zero=3)),
    "megatron": (Mesh(tp=2), dict(plan="megatron")),
    "styles": (Mesh(tp=2), dict(plan={"layers.*.0": "colwise", "layers.*.2": "rowwise"})),
}


def assert_trains_alike(step, eager, **tolerances):
    for turn in range(2):
        batch = seeded(rows, turn)
        assert_close(step(batch), eager(batch), **tolerances)
    assert_close(plain(step.full_state_dict()), plain(eager.full_state_dict()), **tolerances)


def checked_step(make, mesh, **options):
    step = parallel_step(make, rows, mesh, sgd, **options)
    assert_trains_alike(step, eager_step(make, sgd))
    return step


def ops_named(step, name):
    return [op for op in body_ops(step.program.module) if op.name == name]


@pytest.mark.sampled
@pytest.mark.parametrize("lazy", [False, True], ids=["real", "lazy"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_split_and_travel_packed(kind, split, lazy):
    mesh, options = SPLITS[split]
    make = partial(Blocks, kind)
    step = checked_step(make, mesh, lazy=lazy, **options)
    bits = 4 if kind in ("nf4", "nested", "torchao nf4") else 8
    for name in ("layers.0.0.weight", "layers.0.2.weight"):
        assert step.local_state()[name].nbytes == 64 * 256 * bits // 8 // 2
    gathered = [tensor_of(x) for op in ops_named(step, "dist.all_gather") for x in op.results]
    assert all(tensor.bytes <= 64 * 256 * bits // 8 for tensor in gathered)
    assert step.compiles == 1


@pytest.mark.parametrize("kind", ["nested", "torchao int8"])
def test_the_backward_pass_unpacks_again(kind):
    step = parallel_step(partial(Blocks, kind), rows, Mesh(dp=1), sgd)
    backward = [op for op in body_ops(step.program.module) if phase_of(op) == Phase.BACKWARD]
    read = (x for op in backward for x in op.operands if isinstance(x, OpResult))
    kept = [x for x in read if phase_of(x.op) == Phase.FORWARD]
    assert max(tensor_of(value).bytes for value in kept) <= 64 * 256


@pytest.mark.parametrize("kind", ["nf4", pytest.param("torchao int8", marks=pytest.mark.slow)])
def test_microbatches_do_not_hold_all_weights_unpacked(kind):
    step = checked_step(partial(Blocks, kind, blocks=6), Mesh(dp=1), microbatches=2)
    one_unpacked = 64 * 256 * 4
    assert max(map(sum, estimate(step.program.module).peaks)) < 12 * one_unpacked / 2


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao int8"])
def test_repeated_layers_in_tiles(kind):
    options = dict(zero=3, plan="megatron", tiles={"layers.*": 2})
    checked_step(partial(Blocks, kind, blocks=7), Mesh(dp=2, tp=2), **options)


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("split", ["zero3", "megatron"])
def test_outliers_of_int8_are_those_of_the_whole_batch(split):
    mesh, options = SPLITS[split]
    model = seeded(partial(Blocks, "int8")).eval()
    batch = seeded(rows)
    batch[0] *= 3  # the first rank alone has the outliers
    expected = model(batch)
    assert 0 < len(model.layers[0][0].state.idx) < 64
    step = parallel_step(partial(Blocks, "int8"), rows, mesh, sgd, **options)
    assert_close(step.evaluate(batch), expected, rtol=1e-6)
    assert len(step.local_state()["layers.0.2.weight"].flatten()) == 64 * 256 // 2


@pytest.mark.sampled(count=2)
@pytest.mark.parametrize("split", ["zero3", "megatron"])
@pytest.mark.parametrize("width", [96, 40, 33], ids=["spanning rows", "many rows", "odd"])
def test_blocks_need_not_end_with_the_rows(width, split):
    checked_step(partial(Blocks, "nested", width), SPLITS[split][0], **SPLITS[split][1])


def test_packed_data_in_bf16_keeps_its_bits_under_fp16():
    def make():
        import bitsandbytes as bnb

        model = Blocks("nf4")
        layer = bnb.nn.Linear4bit(256, 64, False, quant_storage=torch.bfloat16)
        model.layers[0][2] = layer.to("cpu")
        return model

    step = parallel_step(make, rows, Mesh(dp=2), sgd, zero=3, precision="fp16")
    model = seeded(make)
    assert_close(step(batch := rows()).float(), model(batch), rtol=1e-2)
    for name in ("layers.0.2.weight", "layers.0.2.weight.absmax"):
        kept, given = (
            each[name].view(torch.uint8) for each in (step.full_state_dict(), model.state_dict())
        )
        assert torch.equal(kept, given)


@pytest.mark.slow
def test_autocast_reaches_the_product_as_on_one_device():
    def loss(model, batch):
        with torch.autocast("cpu"):
            return model(batch)

    def make():
        model = Blocks("nested")
        for layer in model.layers[0][::2]:
            layer.compute_dtype, layer.compute_type_is_set = torch.float32, True
        return model

    step = parallel_step(make, rows, Mesh(dp=1), sgd, loss=loss)
    assert_trains_alike(step, eager_step(make, sgd, loss=loss))


@pytest.mark.sampled(count=2, keep=["nested"])
@pytest.mark.parametrize("kind", KINDS)
def test_another_model_resumes_on_another_mesh(kind, tmp_path):
    make = partial(Blocks, kind)
    step, eager = parallel_step(make, rows, Mesh(dp=3), sgd, zero=3), eager_step(make, sgd)
    assert_trains_alike(step, eager)
    step.save(tmp_path)
    for load in (
        lambda to: to.load(tmp_path),
        lambda to: to.load_state_dict(step.full_state_dict()),
    ):
        other = seeded(make, 7)
        resumed = shardir.parallelize(
            other, rows(), Mesh(tp=2), optimizer=sgd(other), plan="megatron"
        )
        load(resumed)
        assert_close(resumed(batch := rows()), eager.model(batch))


def with_4bit(**settings):
    import bitsandbytes as bnb

    model = Blocks("nf4")
    model.layers[0][2] = bnb.nn.Linear4bit(256, 64, False, **settings).to("cpu")
    return model


OTHER_PACKINGS = {
    "4-bit type": [partial(with_4bit, quant_type=kind) for kind in ("fp4", "nf4")],
    "storage": [partial(with_4bit, quant_storage=x) for x in (torch.float16, torch.bfloat16)],
    "scales": [partial(with_4bit, compress_statistics=nested) for nested in (False, True)],
    "8-bit type": [partial(Blocks, "torchao fp8"), partial(Blocks, "torchao int8")],
}


@pytest.mark.sampled(count=1, keep=["4-bit type"])
@pytest.mark.parametrize("case", OTHER_PACKINGS)
def test_weights_that_are_packed_in_another_way_are_refused(case, tmp_path):
    saved, step = (
        parallel_step(make, rows, Mesh(dp=2), sgd, zero=3) for make in OTHER_PACKINGS[case]
    )
    saved(rows())
    saved.save(tmp_path)
    before = step.full_state_dict()["first.weight"]
    message = r"\.weight' is packed as|\.absmax' (is packed as|has the shape)"
    with pytest.raises(ShardirError, match=message):
        step.load(tmp_path, weights_only=True, strict=False)
    with pytest.raises(ShardirError, match=message):
        step.load_state_dict(saved.full_state_dict(), strict=False)
    assert torch.equal(step.full_state_dict()["first.weight"], before)


class Experts(torch.nn.Module):
    def __init__(self):
        from bitsandbytes.nn.parametrize import replace_parameter_4bit

        super().__init__()
        self.first = torch.nn.Linear(8, 64)
        self.experts = torch.nn.Parameter(torch.randn(2, 64, 64) / 8, requires_grad=False)
        replace_parameter_4bit(self, "experts", compress_statistics=True)

    def forward(self, x):
        return (self.first(x) @ self.experts).square().mean()


def test_a_parametrized_weight_is_saved_with_its_scales(tmp_path):
    step = checked_step(Experts, Mesh(dp=2), zero=3)
    assert step.local_state()["parametrizations.experts.original"].nbytes == 2 * 64 * 64 // 2 // 2
    step.save(tmp_path)
    for load in (
        lambda to: to.load(tmp_path),
        lambda to: to.load_state_dict(step.full_state_dict()),
    ):
        other = seeded(Experts, 7)
        resumed = shardir.parallelize(other, rows(), Mesh(dp=1), optimizer=sgd(other))
        load(resumed)
        assert_close(plain(resumed.full_state_dict()), plain(step.full_state_dict()))


@pytest.mark.slow
def test_a_dense_weight_is_quantized_once_whatever_holds_its_bits(tmp_path):
    from transformers import AutoModelForCausalLM

    path = quantized.saved_llama(tmp_path)
    config = quantized.quantization_config("nf4")
    config.bnb_4bit_quant_storage = torch.bfloat16
    with shardir.lazy_init():
        model = AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
    groups = quantized_together({each.name: each.in_shape for each in tensors_in(model)})
    name = "model.layers.0.mlp.up_proj.weight"
    assert [name, f"{name}.absmax"] in groups


@pytest.mark.slow
def test_an_adapter_that_is_added_later_is_saved_as_one(tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(quantized.saved_llama(tmp_path / "model"))
    shardir.distribute(model, Mesh(dp=2), zero=3)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(plain(loaded.state_dict()), plain(model.state_dict()))


def test_packed_data_is_not_cast_into_a_dense_weight():
    model = torch.nn.Linear(8, 4)
    step = shardir.parallelize(model, rows(), Mesh(dp=1))
    with pytest.raises(ShardirError, match="is quantized in the state dict"):
        step.load_state_dict({"weight": torch.ones(4, 8, dtype=torch.int8)}, strict=False)


@pytest.mark.slow
def test_a_model_that_is_dequantized_saves_dense_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    load = AutoModelForCausalLM.from_pretrained
    path = quantized.saved_llama(tmp_path / "model")
    model, eager = (
        load(path, quantization_config=quantized.quantization_config("nested")) for _ in range(2)
    )
    shardir.distribute(model, Mesh(dp=2), zero=3)
    model.dequantize().save_pretrained(tmp_path / "dense")
    assert_close(load(tmp_path / "dense").state_dict(), eager.dequantize().state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_training_goes_on_after_a_merge_is_undone(dora, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    path = quantized.saved_llama(tmp_path)
    ids = torch.randint(2, 20, (4, 6))

    def make():
        config = quantized.quantization_config("nested")
        model = AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
        adapters = peft.LoraConfig(r=4, target_modules=["down_proj"], use_dora=dora)
        return peft.get_peft_model(model, adapters).train()

    def losses(model):
        optimizer = sgd(model)
        for change in (None, model.merge_adapter, model.unmerge_adapter, None):
            with warnings.catch_warnings(action="ignore"):  # that merging rounds
                change and change()
            yield (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).item()
            if loss.requires_grad:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    model = shardir.distribute(seeded(make), Mesh(tp=2), plan="megatron")
    assert_close(list(losses(model)), list(losses(seeded(make))))


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao int8"])
def test_the_distributed_model_stays_a_model(kind):
    model, eager = (seeded(partial(Blocks, kind)) for _ in range(2))
    shardir.distribute(model, Mesh(dp=2), zero=3)
    batch = rows()
    assert_close(model(batch), eager(batch))
    assert_close(plain(model.state_dict()), plain(eager.state_dict()))
    assert_close(model.to("cpu")(batch), eager(batch))
    assert_close(copy.deepcopy(model)(batch), eager(batch))
    hidden = torch.randn(3, 64)
    assert_close(model.layers[0](hidden), eager.layers[0](hidden))  # op by op
    assert_close(model(batch), eager(batch))
    for each in (model, eager):
        each.layers[0][2] = seeded(partial(quantized_linear, kind, 256, 64), 3)
    assert_close(model(batch), eager(batch))


class Branching(Blocks):
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x) if x.square().mean() > 0 else x
        return x.square().mean()


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("split", ["zero3", "styles"])
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao int8"])
def test_graph_breaks(kind, split):
    model, eager = (seeded(partial(Branching, kind, blocks=2)) for _ in range(2))
    mesh, options = SPLITS[split]
    shardir.distribute(model, mesh, **options)
    for each in (model, eager):
        optimizer = sgd(each)
        for turn in range(2):
            optimizer.zero_grad()
            each(seeded(rows, turn)).backward()
            optimizer.step()
    assert_close(plain(model.state_dict()), plain(eager.state_dict()))
    assert len(shardir.report_of(model).programs) >= 2


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao int8"])
def test_check_takes_a_quantized_model(kind):
    model = Blocks(kind)
    assert shardir.check(model, rows(), Mesh(dp=2), optimizer=sgd(model), zero=3).steps


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nested", "torchao int8"])
def test_inductor(kind):
    checked_step(partial(Blocks, kind), Mesh(tp=2), plan="megatron", backend="inductor")


def test_what_cannot_work_is_refused(tmp_path):
    import bitsandbytes as bnb
    from safetensors.torch import save_file
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    for layer, message in [
        (bnb.nn.Linear4bit(64, 64), "not quantized yet"),
        (bnb.nn.Linear8bitLt(64, 64), "has_fp16_weights=True"),
    ]:
        with pytest.raises(ShardirError, match=message):
            shardir.distribute(layer, Mesh(dp=2))
    model = Blocks("nf4")
    quantize_(model.first, int8_weight_only_quantized_training())
    with pytest.raises(ShardirError, match=r"'first\.weight' .* can only be frozen"):
        shardir.parallelize(model, rows(), Mesh(dp=2), optimizer=sgd(model))
    step = parallel_step(partial(Blocks, "torchao int8"), rows, Mesh(dp=2), sgd, zero=3)
    dense = {"layers.0.0.weight": torch.randn(256, 64)}
    with pytest.raises(ShardirError, match="is quantized in the model"):
        step.load_state_dict(dense, strict=False)
    save_file(dense, tmp_path / "model.safetensors")
    with pytest.raises(ShardirError, match="quantized already"):
        step.load(tmp_path, strict=False)
    with pytest.raises(ShardirError, match="only transformers can write"):
        step.save_pretrained(tmp_path)


@pytest.mark.sampled(count=1, keep=["nested"])
@pytest.mark.parametrize("kind", ["nested", "nf4", "int8", "torchao int8"])
def test_quantized_and_dense_files_load_lazily(kind, tmp_path):
    from transformers import AutoModelForCausalLM

    load = AutoModelForCausalLM.from_pretrained
    config = quantized.quantization_config(kind)
    stock = load(quantized.saved_llama(tmp_path / "dense"), quantization_config=config)
    stock.save_pretrained(tmp_path / "packed")
    read_whole = []
    stock_read = DeferredRead.full_tensor

    def full_tensor(self):
        read_whole.append(self.numel())
        return stock_read(self)

    ids = torch.randint(2, 20, (2, 5))
    with mock.patch.object(DeferredRead, "full_tensor", full_tensor):
        with shardir.lazy_init():
            model = load(tmp_path / "packed")
        step = shardir.parallelize(model, {"input_ids": ids}, Mesh(tp=2), plan="megatron")
    assert max(read_whole, default=0) < 1000, "each rank reads only its slices of the weights"
    assert_close(step({"input_ids": ids}).logits, stock(ids).logits)
    with shardir.lazy_init():
        model = load(tmp_path / "dense", quantization_config=config)
    step = shardir.parallelize(model, {"input_ids": ids}, Mesh(dp=2), zero=3)
    step.save_pretrained(tmp_path / "again")
    assert_close(plain(load(tmp_path / "again").state_dict()), plain(stock.state_dict()))


def stock_qlora(folder, kind="nested", **arguments):
    path = quantized.saved_llama(folder / "model")
    return quantized.qlora_outcome(
        quantized.qlora_trainer(path, folder / "stock", 4, kind, **arguments)
    )


@pytest.mark.sampled(count=1, keep=["nested"])
@pytest.mark.parametrize("kind", ["nested", "nf4", "int8", "torchao int8"])
def test_qlora_equals_the_stock_run_and_merges(kind, tmp_path):
    quantized.check_qlora(tmp_path, stock_qlora(tmp_path, kind), kind)


@pytest.mark.slow
def test_qlora_on_two_processes(tmp_path):
    torch.save(stock_qlora(tmp_path), tmp_path / "expected.pt")
    assert script_on_processes("tests.quantized", 2, tmp_path).count("passed") == 2


@pytest.mark.slow
def test_qlora_on_a_worker(tmp_path):
    expected = stock_qlora(tmp_path)
    with shardir.start(2, automatic=False):
        quantized.check_qlora(tmp_path, expected)
