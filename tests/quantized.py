"""Tiny models with quantized weights, and the QLoRA recipe.

`python -m tests.quantized FOLDER` compares that with the stock run under torchrun.
"""

import math
import os
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import shardir
from shardir.session.own_loop.distribution import session_of
from tests.parity import assert_close

KINDS = ("nf4", "nested", "int8", "torchao int8", "torchao int4", "torchao fp8", "torchao nf4")


def quantized_linear(kind, inputs, outputs, bias=False):
    """Returns a frozen linear layer. Only the first three kinds are bitsandbytes'."""
    if kind.startswith("torchao"):
        return _torchao_linear(kind.split()[1], nn.Linear(inputs, outputs, bias))
    import bitsandbytes as bnb

    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(inputs, outputs, bias, has_fp16_weights=False, threshold=1.5)
    else:
        nested = kind == "nested"
        layer = bnb.nn.Linear4bit(inputs, outputs, bias, None, nested, "nf4")
    return layer.requires_grad_(False).to("cpu")


def _torchao_linear(kind, layer):
    import torchao.quantization as ao

    layer.requires_grad_(False)
    if kind == "nf4":
        layer.weight = nn.Parameter(ao.to_nf4(layer.weight.data, 64, 16), requires_grad=False)
        return layer
    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, granularity=ao.PerGroup(32)),
        "fp8": ao.Float8WeightOnlyConfig(),
    }
    for config in configs.values():
        config.set_inductor_config = False  # which would change torch's precision for good
    ao.quantize_(layer, configs[kind])
    return layer


class Blocks(nn.Module):
    """A trained layer, and then frozen blocks that its gradient passes through."""

    def __init__(self, kind, width=256, blocks=1):
        super().__init__()
        self.first = nn.Linear(8, 64)
        self.layers = nn.ModuleList(
            nn.Sequential(
                quantized_linear(kind, 64, width, bias=True),
                nn.SiLU(),
                quantized_linear(kind, width, 64),
            )
            for _ in range(blocks)
        )

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def rows():
    return torch.randn(4, 8)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def sgd(model):
    return torch.optim.SGD(trainable(model), lr=0.1)


def low_bit_optimizer(name, model, **settings):
    """`name` is a class of bitsandbytes, or "torchao" and one of that library's."""
    settings = {"lr": 1e-2} | ({} if "Lion" in name or "LARS" in name else {"eps": 1e-3}) | settings
    if name.startswith("torchao"):
        import torchao.optim

        return getattr(torchao.optim, name.split()[1])(trainable(model), **settings)
    import bitsandbytes as bnb

    return getattr(bnb.optim, name)(trainable(model), min_8bit_size=256, **settings)


def in_fp8(model, recipe, names=None, **changes):
    """Converts linear layers to float8 training. Padding lets a GPU take any number of rows."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), pad_inner_dim=True, **changes)
    chosen = names and (lambda _, name: name in names)
    return convert_to_float8_training(model, config=config, module_filter_fn=chosen)


def plain(state_dict):
    """Returns a state dict with each of torchao's wrappers as the ordinary tensors within it."""
    tensors = {}
    for name, tensor in state_dict.items():
        if hasattr(tensor, "__tensor_flatten__"):
            inner = tensor.__tensor_flatten__()[0]
            tensors |= plain({f"{name}.{key}": getattr(tensor, key) for key in inner})
        else:
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            tensors[name] = whole.detach().cpu().double()
    return tensors


def saved_llama(folder):
    """Its sizes let tp=2 split every weight between blocks of 64."""
    from tests.trainers import saved_model

    return saved_model(folder, hidden_size=128, intermediate_size=256, num_hidden_layers=1)


def quantization_config(kind, dtype=torch.float32):
    from transformers import BitsAndBytesConfig, TorchAoConfig

    if kind == "torchao int8":
        from torchao.quantization import Int8WeightOnlyConfig

        return TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    return BitsAndBytesConfig(
        load_in_4bit=kind != "int8",
        load_in_8bit=kind == "int8",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=kind == "nested",
        bnb_4bit_compute_dtype=dtype,
    )


def qlora_trainer(path, output, rows_per_device, kind="nested", lazy=False, **arguments):
    """The usual recipe. The rank gives the adapters enough elements for 8-bit moments."""
    from peft import LoraConfig, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    from tests import trainers

    arguments = {
        **dict(output_dir=str(output), use_cpu=True, bf16=False, report_to=[], disable_tqdm=True),
        **dict(per_device_train_batch_size=rows_per_device, max_steps=3, logging_steps=1),
        **dict(optim="adamw_8bit", learning_rate=0.01, adam_epsilon=1e-3, save_strategy="no"),
        **arguments,
    }
    dtype = torch.bfloat16 if arguments["bf16"] else torch.float32
    config = {"quantization_config": quantization_config(kind, dtype)} if kind else {}
    with shardir.lazy_init() if lazy else nullcontext():
        model = prepare_model_for_kbit_training(
            AutoModelForCausalLM.from_pretrained(path, **config)
        )
        torch.manual_seed(1)
        return SFTTrainer(
            model=model,
            processing_class=trainers.tokenizer(),
            args=SFTConfig(**arguments),
            train_dataset=trainers.rows("text"),
            peft_config=LoraConfig(r=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        )


def qlora_outcome(trainer, **train):
    """What a run logs and saves, and then the logits of its merged model, saved and loaded."""
    from transformers import AutoModelForCausalLM

    from tests.trainers import outcome

    found = outcome(trainer, **train)
    folder = Path(trainer.args.output_dir) / "merged"
    with warnings.catch_warnings(action="ignore"):  # that merging rounds
        trainer.model.merge_and_unload().save_pretrained(folder)
    merged = AutoModelForCausalLM.from_pretrained(folder)
    return found, plain(merged.state_dict())


def assert_same_qlora(actual, expected):
    """8-bit moments and merged weights are rounded, so a few elements may be a step apart."""
    assert_close(actual[0], expected[0], atol=1e-4)
    assert actual[1].keys() == expected[1].keys()
    for name, tensor in expected[1].items():
        if "quant_state" not in name:  # which has a float as text
            differs = ~torch.isclose(actual[1][name], tensor, rtol=1e-4)
            assert differs.sum() <= 1 + tensor.numel() // 100, name


def check_qlora(folder, expected, kind="nested", **arguments):
    """Trains on ZeRO 3, and then resumes lazily on tp=2."""
    saving = dict(save_strategy="steps", save_steps=2)
    cases = [
        (shardir.Mesh(dp=2), dict(zero=3), None),
        (shardir.Mesh(tp=2), dict(plan="megatron"), str(folder / "dp" / "checkpoint-2")),
    ]
    for mesh, options, resume in cases:
        output, rows = (folder / "tp", 4) if resume else (folder / "dp", 2)
        own = dict(lazy=bool(resume), **saving, **arguments)
        trainer = qlora_trainer(str(folder / "model"), output, rows, kind, **own)
        shardir.distribute_trainer(trainer, mesh, **options)
        session = session_of(trainer.model)
        actual = qlora_outcome(trainer, resume_from_checkpoint=resume)
        assert_same_qlora(actual, expected)
        assert session.compiles, "it has not run op by op"
        packed = [e for name, e in session.state.entries.items() if "base_layer.weight" in name]
        packed = [entry for entry in packed if entry.name.endswith("weight")]
        assert len(packed) == 7
        assert all(2 * e.layout.largest_shard == math.prod(e.layout.shape) for e in packed)


if __name__ == "__main__":
    check_qlora(Path(sys.argv[1]), torch.load(Path(sys.argv[1]) / "expected.pt"))
    print(f"rank {os.environ['RANK']} passed", flush=True)
