"""One rank's graph, from hand-written programs: memory reuse, state, kernels, and what a program may call."""

import math

import pytest
import torch
from torch.testing import assert_close

from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.backend.random_streams import RandomStreams
from shardir.ir.program import Program
from shardir.passes.manager import PassManager
from shardir.support.errors import ShardirError

V = "tensor<4xf32>"
M = "tensor<2x2xf32>"


def rank_of(text, rank=0, mesh="x = 1", backend="eager", device="cpu", **env):
    program = Program.parse(f"dist.mesh @m = <{mesh}>\n{text}")
    PassManager.parse("auto-parallel").run(program)
    env = Env(torch.device(device), **env)
    compiled = compile_rank(program.module, rank, env, backend)
    compiled.startup()
    return compiled, env


def stateful(body, results=V, arguments=f"%x: {V}"):
    """Two states, @a = [0, 1, 2, 3] and @b = [7, 7, 7, 7]."""
    return rank_of(f"""
        dist.state @a buffer : {V}
        dist.state @b buffer : {V}
        func.func @startup() {{
          %a = aten.arange() {{start = 0, end = 4}} : {V}
          %b = aten.full() {{fill_value = 7}} : {V}
          dist.persist %a as @a
          dist.persist %b as @b
          func.return
        }}
        func.func @step({arguments}) -> ({results}) {{ {body} }}
    """)


def methods(compiled):
    return [node.target for node in compiled.graph.nodes if node.op == "call_method"]


def test_dead_intermediates_are_overwritten_but_inputs_and_viewed_values_are_not():
    compiled, _ = rank_of(f"""
        func.func @main(%x: {V}) -> ({V}, {M}) {{
          %a = aten.exp(%x) : {V}
          %view = aten.view(%a) : {M}
          %b = aten.neg(%a) : {V}
          %c = aten.sin(%b) : {V}
          func.return %c, %view : {V}, {M}
        }}""")
    x = torch.arange(4.0)
    assert_close(compiled.step(x), [x.exp().neg().sin(), x.exp().view(2, 2)])
    assert x.tolist() == [0, 1, 2, 3]
    assert [name for name in methods(compiled) if name in ("exp_", "neg_", "sin_")] == ["sin_"]


@pytest.mark.parametrize("view", ["aten.permute(%a) {dims = [1, 0]}", "aten.expand(%row)"])
def test_an_op_does_not_overwrite_what_it_also_reads_through_a_view(view):
    compiled, _ = rank_of(f"""
        func.func @main(%x: {M}) -> {M} {{
          %a = aten.exp(%x) : {M}
          %row = aten.slice(%a) {{dim = 0, start = 0, end = 1, step = 1}} : tensor<1x2xf32>
          %b = {view} : {M}
          %c = aten.sub(%a, %b) : {M}
          func.return %c : {M}
        }}""")
    a = (x := torch.randn(2, 2)).exp()
    assert_close(compiled.step(x)[0], a - (a.T if "permute" in view else a[:1]))


def test_a_load_after_the_store_reads_the_old_value():
    compiled, env = stateful(f"""
        dist.store %x to @a
        %a = dist.load @a
        func.return %a : {V}""")
    kept = env.state["a"]
    (old,) = compiled.step(torch.ones(4))
    compiled.step(torch.zeros(4))
    assert old.tolist() == [0, 1, 2, 3]
    assert env.state["a"] is kept and kept.tolist() == [0] * 4


def test_states_swap():
    compiled, env = stateful(f"""
        %a = dist.load @a
        %b = dist.load @b
        dist.store %a to @b
        dist.store %b to @a
        func.return %x : {V}""")
    compiled.step(torch.ones(4))
    assert (env.state["a"].tolist(), env.state["b"].tolist()) == ([7] * 4, [0, 1, 2, 3])


def test_an_update_leaves_a_parameter_alone_that_is_read_later():
    body = f"""
        %a = dist.load @a
        %next = optim.sgd(%a, %x, %lr) : {V}
        dist.store %next to @a
        %moved = aten.sub(%next, %a) : {V}
        func.return %moved : {V}"""
    compiled, env = stateful(body, arguments=f"%x: {V}, %lr: f64")
    assert compiled.step(torch.ones(4), 2.0)[0].tolist() == [-2] * 4
    assert env.state["a"].tolist() == [-2, -1, 0, 1]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("aten.from_file.default", "may not call"),
        ("aten.save.default", "unknown op"),
        ("aten.relu_.default", "may not call"),
        ("aten._local_scalar_dense.default", "may not call"),
        ("debugprims.load_tensor.default", "may not call"),
        ("_c10d_functional.wait_tensor.default", "may not call"),
        ("load_library.__func__.__call__", "unknown op"),
        ("aten.relu.__class__", "unknown op"),
        ("aten.relu.default(print(1))", "is not an op"),
        ("nolib.f.default", "import the library"),
        ("aten.mm.default", "the operand 'mat2' is missing"),
        ("aten.diag_embed.default", r"gave the shape \[4, 4\]"),
    ],
)
def test_a_program_calls_only_functions_of_tensors(target, message):
    call = f'%y = aten.call(%x) {{target = "{target}"}} : {V}'
    text = f"func.func @main(%x: {V}) -> {V} {{ {call} func.return %y : {V} }}"
    with pytest.raises(ShardirError, match=message):
        rank_of(text)[0].step(torch.ones(4))


def test_text_of_the_program_stays_out_of_the_code_and_a_failure_names_its_op():
    compiled, _ = rank_of(f"""func.func @main(%x: {V}) -> {V} {{
        %y = aten.gelu(%x) {{approximate = "'); marker('"}} : {V}
        func.return %y : {V} }}""")
    assert "marker" not in compiled.graph.python_code("self").src
    with pytest.raises(ShardirError, match=r":3:\d+: aten.gelu failed"):
        compiled.step(torch.ones(4))


def test_replicas_draw_alike_and_shards_steps_and_ops_differ():
    split = "!dist.tensor<64xf32, @m, [x]>"
    text = f"""func.func @main() -> ({split}, {split}) {{
        %a = aten.rand() : {split}
        %b = aten.rand() : {split}
        func.return %a, %b : {split}, {split} }}"""

    def draws(rank, step=0):
        torch.manual_seed(rank)
        return rank_of(text, rank, "x = 2, y = 2", rng=RandomStreams(seed=5, step=step))[0].step()

    first, replica, other, later = draws(0), draws(1), draws(2), draws(0, step=1)
    assert_close(first, replica, rtol=0, atol=0)
    assert not any(torch.equal(first[0], x) for x in (first[1], other[0], later[0]))


def attention_program(dtype, heads, groups, queries, keys, size, value_size, masked, causal):
    def tensor(*shape, of=dtype):
        return f"tensor<{'x'.join(map(str, shape))}x{of}>"

    q, k, v = (
        tensor(2, heads, queries, size),
        tensor(2, groups, keys, size),
        tensor(2, groups, keys, value_size),
    )
    out, lse = (
        tensor(2, heads, queries, value_size),
        tensor(2, heads, queries, of=dtype if dtype == "f64" else "f32"),
    )
    mask, args = ", %mask" * masked, f"{{is_causal = {str(causal).lower()}, scale = 0.25}}"
    return f"""func.func @main(%g: {out}, %q: {q}, %k: {k}, %v: {v}, %mask: {tensor(2, 1, queries, keys)})
            -> ({out}, {q}, {k}, {v}) {{
        %out, %lse = aten.attention(%q, %k, %v{mask}) {args} : {out}, {lse}
        %dq, %dk, %dv = aten.attention_backward(%g, %q, %k, %v, %out, %lse{mask}) {args} : {q}, {k}, {v}
        func.return %out, %dq, %dk, %dv : {out}, {q}, {k}, {v} }}"""


ATTENTIONS = [
    ("f32", 4, 2, 16, 16, 8, 8, False, True),
    ("f32", 3, 1, 5, 9, 7, 7, True, False),
    ("f32", 2, 2, 5, 9, 6, 10, True, True),
    ("f64", 2, 1, 9, 5, 4, 4, False, True),
    ("bf16", 4, 2, 128, 128, 64, 64, False, True),
    ("bf16", 4, 2, 33, 33, 16, 16, False, True),
    ("f16", 4, 4, 16, 24, 16, 16, False, True),
    ("bf16", 4, 2, 33, 33, 12, 12, True, False),
]


def check_attention(case, device, backend="eager"):
    name, heads, groups, queries, keys, size, value_size, masked, causal = case
    dtype = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}[
        name
    ]
    torch.manual_seed(0)
    shapes = [
        (heads, queries, value_size),
        (heads, queries, size),
        (groups, keys, size),
        (groups, keys, value_size),
    ]
    g, q, k, v = (
        torch.randn(2, *reversed(shape)).to(dtype).permute(0, 3, 2, 1) for shape in shapes
    )
    mask = torch.randn(2, 1, queries, keys).to(dtype)
    mask[1, :, 1] = -math.inf
    bias = mask.double() if masked else torch.zeros(queries, keys).double()
    bias = bias.masked_fill(torch.ones(queries, keys).bool().triu(1) & causal, -math.inf)
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            *wide, bias, scale=0.25, enable_gqa=True
        )
    expected = [out, *torch.autograd.grad(out, wide, g.double())]
    compiled, _ = rank_of(attention_program(*case), device=device, backend=backend)
    got = compiled.step(*(x.to(device) for x in (g, q, k, v, mask)))
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == dtype
        assert_close(
            ours.double().cpu(),
            theirs,
            rtol=0,
            atol=20 * torch.finfo(dtype).eps * theirs.abs().max().item(),
        )


@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_attention_equals_the_formula(case):
    check_attention(case, "cpu")
