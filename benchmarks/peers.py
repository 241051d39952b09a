"""PyTorch's own parallelism, tuned. Each function turns a model into a step, `batch -> this rank's loss`."""

import warnings
from contextlib import nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, parallel
from torch.nn.parallel import DistributedDataParallel

from benchmarks.models import blocks

LEARNING_RATE = 1e-3
LLAMA_COLUMNS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
)
LLAMA_ROWS = ("self_attn.o_proj", "mlp.down_proj")


def adamw(model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    kinds = ([p for p in parameters if isinstance(p, DTensor) == kind] for kind in (False, True))
    return torch.optim.AdamW(
        [{"params": kind} for kind in kinds if kind], lr=LEARNING_RATE, fused=True
    )


def training_step(model, *, own_rows=False, compiled=False, optimizer=None):
    optimizer = optimizer or adamw(model)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step(batch):
        loss = forward(**(rows_of_rank(batch) if own_rows else batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def rows_of_rank(batch):
    return {key: rows.chunk(dist.get_world_size())[dist.get_rank()] for key, rows in batch.items()}


def one_device(model, compiled=False):
    return training_step(model, compiled=compiled)


def under_ddp(model):
    # torch 2.11 lacks the keyword's new name.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)


def ddp(model, compiled=False):
    return training_step(under_ddp(model), own_rows=True, compiled=compiled)


def ddp_with_zero_1(model):
    wrapped = under_ddp(model)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, lr=LEARNING_RATE, fused=True
    )
    return training_step(wrapped, own_rows=True, optimizer=optimizer)


def ddp_with_accumulation(model, microbatches):
    wrapped = under_ddp(model)
    optimizer = adamw(model)

    def step(batch):
        parts = {key: rows.chunk(microbatches) for key, rows in rows_of_rank(batch).items()}
        total = 0
        for index in range(microbatches):
            with nullcontext() if index == microbatches - 1 else wrapped.no_sync():
                loss = wrapped(**{key: each[index] for key, each in parts.items()}).loss
                (loss / microbatches).backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return total / microbatches

    return step


def ddp_with_checkpointing(model):
    model.activation_checkpointing_enable()
    return ddp(model)


def ddp_with_autocast(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return ddp(model)


def fsdp2(model, compiled=False):
    """Compiled block by block, as FSDP2's hooks must stay outside the graphs."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in blocks(model):
        if compiled:
            block.compile(dynamic=False)
        fully_shard(block, mesh=mesh)
    return training_step(fully_shard(model, mesh=mesh), own_rows=True)


def deepspeed_zero(model, stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # only inference uses it, and it compiles C++
    )
    config = {
        "train_micro_batch_size_per_gpu": 1,  # for its logs alone
        "gradient_clipping": 0,
        # Its default buckets, of 500 million elements, are far larger than these models.
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1 << 21,
            "allgather_bucket_size": 1 << 23,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    # ZeRO 3 replaces `linear` for the whole process, and the other contenders must keep torch's.
    with patch.object(torch.nn.functional, "linear", torch.nn.functional.linear):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        linear = torch.nn.functional.linear

    @patch.object(torch.nn.functional, "linear", linear)
    def step(batch):
        loss = engine(**rows_of_rank(batch)).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def shard_with_dtensor(model, mesh):
    """Llama only: DTensor's styles do not know GPT-2's `Conv1D`."""
    plan = dict.fromkeys(LLAMA_COLUMNS, parallel.ColwiseParallel)
    plan = {
        name: style()
        for name, style in (plan | dict.fromkeys(LLAMA_ROWS, parallel.RowwiseParallel)).items()
    }
    # Making each block's input a DTensor once brings the all-reduces of a layer from 7 down to 4.
    named, first = {"hidden_states": Replicate()}, (Replicate(),)
    plan["self_attn"] = parallel.PrepareModuleInput(
        input_kwarg_layouts=named, desired_input_kwarg_layouts=named
    )
    plan["mlp"] = parallel.PrepareModuleInput(input_layouts=first, desired_input_layouts=first)
    for block in blocks(model):
        parallel.parallelize_module(block, mesh, plan)
    parallel.parallelize_module(
        model.lm_head, mesh, parallel.ColwiseParallel(output_layouts=Replicate())
    )
    return model


def dtensor_tp(model, compiled=False):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return training_step(shard_with_dtensor(model, mesh), compiled=compiled)


def handwritten_tp(model, compiled=False):
    """Megatron's scheme on plain tensors."""
    for block in blocks(model):
        (_split_gpt2_block if hasattr(block, "ln_1") else _split_llama_block)(block)
    if not model.config.tie_word_embeddings:
        _keep_part(model.lm_head, "weight", 0)
        _after(model.model.norm, _Enter)
        _after(model.lm_head, _Gather)
    return training_step(model, compiled=compiled)


def _split_llama_block(block):
    for name in LLAMA_COLUMNS:
        _keep_part(block.get_submodule(name), "weight", 0)
    for name in LLAMA_ROWS:
        _keep_part(block.get_submodule(name), "weight", 1)
        _after(block.get_submodule(name), _Leave)
    _after(block.input_layernorm, _Enter)
    _after(block.post_attention_layernorm, _Enter)


def _split_gpt2_block(block):
    block.attn.split_size //= dist.get_world_size()
    for layer, pieces in ((block.attn.c_attn, 3), (block.mlp.c_fc, 1)):
        _keep_part(layer, "weight", 1, pieces)
        _keep_part(layer, "bias", 0, pieces)
        layer.nf //= dist.get_world_size()
    for layer in (block.attn.c_proj, block.mlp.c_proj):
        _keep_part(layer, "weight", 0)
        layer.forward = lambda x, layer=layer: _Leave.apply(x @ layer.weight) + layer.bias
    _after(block.ln_1, _Enter)
    _after(block.ln_2, _Enter)


def _keep_part(module, name, dim, pieces=1):
    whole = getattr(module, name).detach()
    parts = [
        piece.chunk(dist.get_world_size(), dim)[dist.get_rank()]
        for piece in whole.chunk(pieces, dim)
    ]
    setattr(module, name, torch.nn.Parameter(torch.cat(parts, dim)))


def _after(module, function):
    module.register_forward_hook(lambda _module, _inputs, output: function.apply(output))


def _all_reduced(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return _all_reduced(grad)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _all_reduced(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(dist.get_world_size(), -1)[dist.get_rank()].contiguous()
