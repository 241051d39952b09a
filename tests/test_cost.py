"""The cost model, reports, plans as dicts, and the ranking of meshes."""

import json
from dataclasses import asdict
from html.parser import HTMLParser

import pytest
import torch
import transformers as hf
from torch import nn

import shardir
from shardir import Cluster, Mesh, PassManager, Program, ShardirError
from shardir.dialects.dist.notation import parse_layout
from shardir.dialects.module import body_ops
from shardir.passes.cost import estimate, op_seconds, reshard_seconds
from tests.zoo import GQA, ZOO, text

H100 = Cluster.of("h100")


class Blocks(nn.Module):
    def __init__(self, width=16, layers=4):
        super().__init__()

        def block():
            return nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        self.layers = nn.Sequential(*(block() for _ in range(layers)))

    def forward(self, x):
        return self.layers(x).square().mean()


def exported(mesh, model=None, batch=None, **options):
    model, batch = model or Blocks(), torch.randn(64, 16) if batch is None else batch
    return shardir.export(
        model, batch, mesh, optimizer=torch.optim.AdamW(model.parameters()), **options
    )


def cost_of(mesh, **options):
    return estimate(
        PassManager.parse("auto-parallel")
        .run(exported(mesh, **{"plan": "megatron"} | options))
        .module
    )


def test_the_roofline():
    program = Program.parse("""
        dist.mesh @m = <tp = 4>
        func.func @main(%x: !dist.tensor<8192x8192xbf16, @m, [_, _]>, %w: !dist.tensor<8192x8192xbf16, @m, [_, tp]>) {
          %0 = aten.mm(%x, %w) : !dist.tensor<8192x8192xbf16, @m, [_, tp]>
          %1 = aten.relu(%0) : !dist.tensor<8192x8192xbf16, @m, [_, tp]>
          func.return
        }""")
    mm, relu, _ = body_ops(program.module)
    assert op_seconds(mm, H100) == pytest.approx(H100.launch + 2 * 8192**3 / 4 / H100.half_flops)
    assert op_seconds(relu, H100) == pytest.approx(
        H100.launch + 2 * 2 * 8192**2 / 4 / H100.memory_bandwidth
    )


def test_a_collective_pays_for_the_links_that_its_ranks_cross():
    def all_reduce(mesh, axis):
        layouts = (
            parse_layout(text, mesh, (1 << 30,)) for text in (f"[_], partial<sum: {axis}>", "[_]")
        )
        return reshard_seconds(*layouts, "f32", H100)

    mesh, sent = Mesh(dp=8, tp=8), 2 * 7 / 8 * (4 << 30)
    assert all_reduce(mesh, "tp") == pytest.approx(sent / H100.node_bandwidth, rel=0.01)
    assert all_reduce(mesh, "dp") == pytest.approx(sent / H100.network_bandwidth, rel=0.01)
    transposed = Mesh(dp=8, tp=8, ranks=[8 * tp + dp for dp in range(8) for tp in range(8)])
    assert all_reduce(transposed, "dp") == all_reduce(mesh, "tp")


def test_a_program_keeps_its_calibration(tmp_path):
    (path := tmp_path / "cluster.json").write_text(
        json.dumps(asdict(H100) | {"name": "mine", "launch": 1.0})
    )
    program = exported(Mesh(dp=2), cluster=path, plan={})
    path.unlink()
    assert " s a step, on mine" in Program.parse(str(program)).report()


@pytest.mark.parametrize(
    "source, message",
    [
        ("h1000", "unknown cluster"),
        ("missing.json", "cannot read"),
        ({"memory": 1}, "lacks half_flops"),
        ({"base": "a100", "memroy": 1}, "did you mean 'memory'"),
        ({"base": "a100", "node_bandwidth": 0}, "positive number"),
        (3, "no cluster"),
    ],
)
def test_bad_clusters(source, message):
    with pytest.raises(ShardirError, match=message):
        Cluster.of(source)


@pytest.mark.parametrize(
    "mesh, rows, options",
    [
        (Mesh(dp=3), 5, dict(zero=3)),
        (Mesh(dp=2, tp=3), 8, dict(zero=1, precision="bf16", clip_grad_norm=1.0)),
        (Mesh(pp=2, dp=2), 7, dict(microbatches=3, zero=2)),
    ],
    ids=repr,
)
def test_predicted_bytes_and_state_are_exact(mesh, rows, options):
    batch, model = torch.randn(rows, 16), Blocks()
    step = shardir.Step(
        exported(mesh, model, batch, plan="megatron", **options), state=model.state_dict()
    )
    cost, comms = (
        estimate(step.program.module),
        [step._session.world.comm(rank) for rank in range(mesh.size)],
    )
    before = [comm.sent for comm in comms]
    step(batch)
    # Processes send each other the fp32 loss after the program, where the simulator reads it from the ranks.
    loss = [4 * sum(move.sent(rank) for move, _ in cost.epilogue) for rank in range(mesh.size)]
    assert any(loss) == ("pp" in repr(mesh))
    assert [
        c.sent - b + extra for c, b, extra in zip(comms, before, loss, strict=True)
    ] == pytest.approx([cost.bytes_sent(rank) for rank in range(mesh.size)])
    held = max(
        sum(tensor.nbytes for tensor in step.local_state(rank).values())
        for rank in range(mesh.size)
    )
    assert max(sum(peak[:4]) for peak in cost.peaks) == held


def test_memory_follows_the_options():
    plain, sharded = cost_of(Mesh(dp=4)).memory, cost_of(Mesh(dp=4), zero=3).memory
    assert sharded["parameters"] * 4 == plain["parameters"]
    large = dict(batch=torch.randn(4096, 16))
    assert (
        cost_of(Mesh(dp=1), recompute=["layers.*"], **large).peak_bytes
        < cost_of(Mesh(dp=1), **large).peak_bytes
    )
    gpipe, alternating = (
        cost_of(Mesh(pp=2), microbatches=8, schedule=s, **large) for s in ("gpipe", "1f1b")
    )
    assert alternating.memory["activations"] < gpipe.memory["activations"] / 2


def test_a_pipeline_has_its_bubble():
    cluster = {"base": "h100", "launch": 0, "latency": 0, "node_hop": 0, "node_bandwidth": 1e18}
    cost = cost_of(Mesh(pp=4), microbatches=4, batch=torch.randn(1 << 16, 16), cluster=cluster)
    assert cost.seconds / max(clock.compute for clock in cost.timing.clocks) == pytest.approx(
        7 / 4, rel=0.15
    )


def test_the_report_folds_layers_and_names_sources():
    class WithoutRule(Blocks):
        def forward(self, x):
            return super().forward(torch.fft.rfft(x, n=30).abs())

    program = exported(
        Mesh(dp=2, tp=2), WithoutRule(), plan={"layers.*.0": "colwise", "layers.*.2": "rowwise"}
    )
    before, lines = str(program), [" ".join(line.split()) for line in program.report().splitlines()]
    assert (
        "layers.{0-3}.0.weight 64x16xf32 [tp, _] the same 8.19 kB the plan has 'layers.*.0': 'colwise'"
        in lines
    )
    assert any(line.startswith("all_reduce tp") and "test_cost.py:" in line for line in lines)
    assert str(program) == before


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    model, tags = Blocks(), []
    model.layers.add_module("<script src='x'>\x1b", nn.Linear(16, 16))
    report = exported(Mesh(pp=2, tp=2), model, plan="megatron", microbatches=2).report()
    report.save(tmp_path / "report.html")
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "report.html").read_text())
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in tags)
    pictures = {attributes["aria-label"] for tag, attributes in tags if tag == "svg"}
    assert {
        "memory over the step",
        "the schedule of the microbatches",
        "the layout [tp, _] on [pp = 0]",
    } <= pictures
    assert "<script src='x'>" in report and "\x1b" not in report


@pytest.mark.parametrize(
    "make_model, mesh, options",
    [
        (ZOO["gpt2"][0], Mesh(dp=2, tp=2), dict(zero=3)),
        (
            lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GQA)),
            Mesh(pp=2, tp=4),
            dict(microbatches=2),
        ),
    ],
    ids=["fused and tied", "a split axis"],
)
def test_a_plan_survives_json_and_gives_the_same_program(make_model, mesh, options):
    model = make_model()
    first = PassManager.parse("auto-parallel").run(
        exported(mesh, model, text(), plan="megatron", **options)
    )
    second = exported(mesh, model, text(), plan=json.loads(json.dumps(first.plan)), **options)
    PassManager.parse("auto-parallel").run(second)
    assert second.plan == first.plan and any("tp" in layout for layout in first.plan.values())
    assert estimate(second.module).seconds == estimate(first.module).seconds


def test_meshes_are_ranked_without_weights():
    with shardir.lazy_init():
        model = Blocks(width=4096, layers=2)
    options = dict(
        optimizer=torch.optim.AdamW(model.parameters()), plan="megatron", zero=0, memory_limit="4GB"
    )
    batch = torch.empty(4096, 4096, device="meta")
    ranking = shardir.rank_meshes(model, batch, 4, offload=[], **options)
    assert [c.seconds for c in ranking] == sorted(c.seconds for c in ranking)
    assert len(ranking) >= 3 and all(c.mesh.size == 4 and c.peak_bytes <= 4e9 for c in ranking)
    assert "memory_limit" in ranking.refused[Mesh(pp=1, dp=4, tp=1)] and "time a step" in str(
        ranking
    )


def test_ranking_tries_experts_and_context_parallelism():
    make_model, make_batch = ZOO["mixtral"]
    model, batch = make_model(), {key: rows[:2] for key, rows in make_batch().items()}
    options = dict(optimizer=torch.optim.SGD(model.parameters()), plan="megatron", max_pp=1)
    ranking = shardir.rank_meshes(
        model, batch, 4, cluster={"base": "h100", "node_size": 1}, **options
    )
    assert {(each.mesh.size_of("ep"), each.mesh.size_of("cp")) for each in ranking} == {
        (1, 2),
        (2, 2),
    }
