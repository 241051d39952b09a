"""Random sets of options, each taken through a whole run beside eager PyTorch.

A run trains, trains on new shapes, evaluates, saves, loads under another mesh and other options, and trains again.
Where there is a GPU, real or emulated, most runs use it.
To cover a new option, add a line to `TRAINING` or `PLACEMENT`, and one to `expectations` if it leaves a mark.
`python -m tests.test_random_options FOLDER FIRST STOP` runs a range of seeds, also under torchrun.
"""

import copy
import math
import os
import random
import re
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import shardir
from shardir import Mesh
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import position_along
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import body_ops
from shardir.options.added_passes import POINTS
from shardir.passes.training.group_zero import group_sizes
from shardir.passes.unfolding import unfold_stacks
from shardir.passes.unfolding.unfold_stacks import LARGE_BYTES
from tests.emulation import is_emulated
from tests.experts import Mixture
from tests.launcher import script_on_processes
from tests.own_loop_step import OwnLoop
from tests.parity import ATOL, RTOL, adamw, assert_close, parallel_step, seeded, sgd
from tests.ragged import share_skipped
from tests.user_passes import Negated

pytestmark = pytest.mark.filterwarnings("error:every row will be computed")

QUICK_SETS, LONG_SETS, REAL_SETS = 2, 300, 1
VOCABULARY, WIDTH, HEADS = 13, 12, 3


class Block(nn.Module):
    def __init__(self, dropout, attends, masked=False):
        super().__init__()
        self.norm, self.drop, self.attends = nn.LayerNorm(WIDTH), nn.Dropout(dropout), attends
        self.masked = masked
        self.up, self.down = (
            nn.Linear(WIDTH, 3 * WIDTH if attends else 7),
            nn.Linear(WIDTH if attends else 7, WIDTH),
        )

    def forward(self, x, present=None):
        hidden = self.up(self.norm(x))
        if self.attends:
            heads = hidden.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            hidden = (
                nn.functional.scaled_dot_product_attention(*heads, **self.mask(x, present))
                .transpose(1, 2)
                .flatten(2)
            )
        return x + self.drop(self.down(hidden.tanh()))

    def mask(self, x, present):
        """Causal, and if `masked` also within a window and within documents of four tokens."""
        if not self.masked and present is None:
            return {"is_causal": True}
        keys = torch.arange(x.shape[1], device=x.device)
        queries = keys[:, None]
        seen = keys <= queries
        if self.masked:
            seen = seen & (keys > queries - 3) & (keys // 4 == queries // 4)
        return {"attn_mask": seen if present is None else seen & present[:, None, None]}


MIXERS = {
    None: lambda x: x,
    "mean": lambda x: x + x.mean(1, keepdim=True),
    "running sum": lambda x: x.cumsum(1) / 2,
    "next position": lambda x: x + x.roll(-1, 1) / 2,
}
"""Ways in which padding reaches the result."""


class Tiny(nn.Module):
    """One attention block and one MLP, whose heads and widths few meshes divide.

    `more` has a letter for each further block: "a" if it attends, and else "m".
    """

    def __init__(
        self,
        tied,
        frozen,
        dropout,
        masked=False,
        experts=0,
        autocast=False,
        ragged=None,
        mixer=None,
        by_hand=False,
        pictures=False,
        reads_values=False,
        more="",
    ):
        super().__init__()
        self.autocast, self.hides_padding, self.mixer = autocast, ragged == "left", mixer
        self.by_hand, self.pictures, self.reads_values = by_hand, pictures, reads_values
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(
            *(Block(dropout, attends=kind == "a", masked=masked) for kind in f"am{more}")
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.register_buffer("gain", torch.rand(WIDTH) * 0.2)
        self.mixture = Mixture(WIDTH, experts) if experts else None
        if tied:
            self.head.weight = self.embed.weight
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def forward(self, ids, labels=None, factors=None, count=4):
        with torch.autocast(ids.device.type, enabled=self.autocast):
            return self.predict(ids, labels, factors, count)

    def predict(self, ids, labels, factors, count):
        assert (ids < VOCABULARY).all(), "a token is unknown"
        x = self.embed(ids)
        if self.pictures:  # as a vision-language model places its images' features
            waves = torch.arange(ids.numel(), device=x.device).cos()[:, None].to(x.dtype)
            x = x.masked_scatter((ids == 1)[..., None], waves * self.embed.weight[2])
        if self.reads_values and ids.max().item() < 0:
            x = -x
        present = ids != 0 if self.hides_padding else None
        x = self.blocks[0](x, present)
        x, balance = self.blocks[1](MIXERS[self.mixer](x)), 0
        for block in self.blocks[2:]:
            x = block(x, present)
        if self.mixture:
            change, balance = self.mixture(
                x, torch.stack([ids, ids // 2], -1) % len(self.mixture.w1)
            )
            x = x + change
        scale = torch.mul
        if self.by_hand:
            x = shardir.constrain(x, "[?, ?, _]")
            scale = shardir.manual(scale, ["[_, _, tp]", "[tp]"], ["[_, _, tp]"])
        logits = self.head(scale(x, self.gain.to(self.head.weight.dtype))).float()
        if labels is None:
            return logits
        # Small enough that fp16's first loss scale does not overflow.
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) + balance
        return loss * factors.float().mean() / count


def tokens(rows, length, ragged=None):
    """Most labels of the first row are ignored, so ranks and microbatches hold unequal counts.

    With a side in `ragged`, rows are also padded there, and every other one begins as the last did.
    """
    ids, labels = torch.randint(VOCABULARY, (2, rows, length))
    labels[0, 2:] = -100
    if ragged:
        ids[1::2, :4] = ids[: rows - 1 : 2, :4]
        lengths = torch.randint(2, length + 1, ((rows + 1) // 2, 1)).repeat_interleave(2, 0)[:rows]
        is_padding = torch.arange(length) >= lengths
        ids[is_padding] = 0
        labels[is_padding | (torch.rand(rows, length) < 0.4) & (torch.arange(length) > 0)] = -100
    if ragged == "left":
        shifts = (length - lengths).flatten().tolist()
        ids, labels = (torch.stack(list(map(torch.roll, each, shifts))) for each in (ids, labels))
    return {"ids": ids, "labels": labels, "factors": torch.ones(rows), "count": 4 + length}


def moved(batch, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


def momentum(model):
    groups = [
        {"params": model.blocks.parameters(), "weight_decay": 0.1},
        {"params": model.embed.parameters()},
    ]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True)


def amsgrad(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-3, amsgrad=True)


def nadam(model):
    return torch.optim.NAdam(model.parameters(), lr=1e-3, eps=1e-3)


def factored(model):
    return torch.optim.Adafactor(model.parameters(), eps=(1e-3, 1e-3))


PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
VOCABULARY_PLAN = {"embed": "rowwise", "head": "colwise"}
PAIRS = [dict(dp=2), dict(dp=2, ranks=[1, 0]), dict(tp=2), dict(pp=2), dict(cp=2), dict(ep=2)]
MESHES = [
    *PAIRS,
    *[
        dict(dp=1),
        dict(dp=3),
        dict(tp=3),
        dict(pp=3),
        dict(dp=2, tp=2, pp=2),
        dict(dp=2, cp=2),
        dict(dp=3, pp=2),
    ],
    *[dict(dp=4), dict(dp=6), dict(pp=2, dp=4), dict(cp=3), dict(pp=2, cp=2)],
    *[dict(ep=3), dict(dp=2, ep=2), dict(ep=2, tp=2), dict(pp=2, ep=2), dict(ep=2, cp=2)],
    *[
        dict(dp=2, tp=2),
        dict(tp=2, dp=2, ranks=[2, 0, 3, 1]),
        dict(dp=2, pp=2),
        dict(pp=2, tp=2),
        dict(cp=2, tp=2),
    ],
]


def stages(drawn):
    ranks = drawn.mesh.size_of("pp")
    one_each = [None, ["blocks.1", "head"][: ranks - 1]] if ranks > 1 else [None]
    two_each = [["blocks.0", "blocks.1", "head"] if ranks == 2 else SIX_STAGES]
    return {"interleaved": two_each, "zero-bubble": one_each + two_each}.get(
        drawn.schedule, one_each
    )


def backends(drawn):
    if drawn.device == "cuda" and is_emulated():
        return ["eager"]
    return ["eager"] * 40 + ["cudagraphs"] * 4 + ["inductor"] * drawn.slow


def unless_broken(choices):
    """A model that reads values has graph breaks, and so only the first of these choices."""
    return lambda drawn: choices[:1] if drawn.reads_values else choices


def can_break(drawn):
    return not (drawn.mesh.has("pp") or drawn.experts or drawn.skip_nonfinite)


SIX_STAGES = ["blocks.0", "blocks.0.down", "blocks.1", "blocks.1.down", "head"]

# Each entry gives an option's choices, or a function of the options above it that does. A repeat adds weight.
TRAINING = {
    "device": ["cpu", "cuda", "cuda", "cuda"] if torch.cuda.is_available() else ["cpu"],
    "tied": [False, True],
    "frozen": [
        (),
        (),
        ("embed",),
        ("blocks.1",),
        ("embed", "blocks.0"),
        ("blocks.0.up", "blocks.1.norm"),
    ],
    "more": [""] * 7 + ["mmmmmm", "aaaaaaa", "amamamamam", "aaaaammmmm"],
    "experts": [0, 0, 2, 5],
    "dropout": [0.0, 0.0, 0.25],
    "masked": [False, True],
    "ragged": [None, "right", "left"],
    "mixer": [None] * 5 + list(MIXERS),
    "pictures": [False, False, True],
    "rng": lambda drawn: ["exact"] if drawn.dropout else ["shard", "exact"],
    "optimizer": [sgd, momentum, adamw, amsgrad, nadam, factored],
    # Between two experts the router's gradient nearly cancels, so in 16 bits it is mostly rounding.
    "precision": lambda drawn: [None] * 5 if drawn.experts == 2 else [None] * 3 + ["bf16", "fp16"],
    "autocast": lambda drawn: [False, False, drawn.precision is None and drawn.experts != 2],
    "clip_grad_norm": [None, 0.02, math.inf],
    "skip_nonfinite": [False, False, True],
}
"""What decides the result, and so stays the same for a whole run."""

PLACEMENT = {
    "mesh": lambda drawn: [Mesh(**axes) for axes in (PAIRS if drawn.pairs else MESHES)],
    "reads_values": lambda drawn: [False, False, can_break(drawn)],
    "plan": lambda drawn: (
        [PLAN, PLAN | VOCABULARY_PLAN, "megatron", "auto"] if drawn.mesh.has("tp") else [None]
    ),
    "sequence_parallel": lambda drawn: [False, drawn.plan not in (None, "auto")],
    "by_hand": lambda drawn: [False, drawn.mesh.has("tp") and not drawn.reads_values],
    "context_parallel": lambda drawn: (
        [None, "ring", "ring", "ulysses", "gather"] if drawn.mesh.has("cp") else [None]
    ),
    "zero": lambda drawn: [0, 1, 2, 3] if drawn.mesh.axes_for(AxisRole.ZERO) else [None],
    "zero_group": lambda drawn: [None, *group_sizes(drawn.mesh)] if drawn.zero else [None],
    "master_grad": lambda drawn: [False, drawn.precision is not None],
    "schedule": lambda drawn: (
        ["1f1b", "gpipe", "interleaved", "zero-bubble"] if drawn.mesh.has("pp") else [None]
    ),
    "microbatches": unless_broken([None, 2, 3, "auto"]),
    "stages": stages,
    "recompute": [None, None, ["blocks.*"], ["blocks.1", "head"], "auto"],
    "tiles": [None, None, 2, {"blocks.*": 3}],
    # Without a limit, the automatic choices aim at the device's memory. Nothing fits this one, so all is tried.
    "cluster": lambda drawn: (
        [None, {"base": "h100", "memory": 1}] if drawn.recompute == "auto" else [None]
    ),
    "memory_limit": lambda drawn: [None] * 3 + [None if drawn.cluster else "1GB"],
    "time_limit": [None, None, 0],
    "offload": ([None] * 6 + [["optimizer"], ["weights"], ["optimizer", "weights", "activations"]]),
    "skip_rows": [True] * 5 + [False],
    "backend": backends,
    "lazy": [False, True],
    "batch_on": lambda drawn: ["cpu", drawn.device],
    "shape": [(1, 4), (3, 5), (4, 6), (5, 3), (7, 4), (8, 2), (4, 7), (6, 8)],
    "own_loop": lambda drawn: [drawn.reads_values, not drawn.skip_nonfinite],
    "local": lambda drawn: (
        [False] if drawn.own_loop else [False, False, bool(drawn.mesh.axes_for(AxisRole.DATA))]
    ),
    "dynamic": lambda drawn: [
        None,
        None,
        None,
        False,
        True,
        *([] if drawn.own_loop else [{0: 16, 1: (2, 16)}]),
    ],
    "passes": [None, None, "cse,dce", {point: [Negated()] for point in POINTS}, {"lowered": "cse"}],
    "large_layers": [False, True, True],
    "background": [False, True],
    "around": [nullcontext] * 8
    + [torch.profiler.profile, partial(torch.autograd.set_detect_anomaly, True)],
}
"""What must not change the result. It is drawn again for the step that loads the checkpoint."""

NOT_KEYWORDS = (
    "own_loop",
    "real",
    "pairs",
    "slow",
    "tied",
    "frozen",
    "dropout",
    "masked",
    "ragged",
    "mixer",
    "experts",
    "autocast",
    "shape",
    "local",
    "background",
    "around",
    "batch_on",
    "by_hand",
    "pictures",
    "reads_values",
    "more",
    "large_layers",
)


def draw(seed, table, **given):
    """Each option has its own generator, so a new one leaves the others' values as they were."""
    drawn = SimpleNamespace(**given)
    for name, choices in table.items():
        setattr(
            drawn,
            name,
            random.Random(f"{seed} {name}").choice(
                choices(drawn) if callable(choices) else choices
            ),
        )
    return drawn


def model_of(drawn):
    names = "tied", "frozen", "dropout", "masked", "experts", "autocast", "ragged", "mixer", "more"
    given = {name: getattr(drawn, name) for name in names}
    flags = {name: getattr(drawn, name, False) for name in ("by_hand", "pictures", "reads_values")}
    return Tiny(**given, **flags)


@pytest.fixture(autouse=True)
def large_bytes_is_restored(monkeypatch):
    monkeypatch.setattr(unfold_stacks, "LARGE_BYTES", LARGE_BYTES)


def step_of(drawn):
    keywords = {name: value for name, value in vars(drawn).items() if name not in NOT_KEYWORDS}
    unfold_stacks.LARGE_BYTES = 0 if drawn.large_layers else LARGE_BYTES
    if drawn.own_loop:
        return OwnLoop(partial(model_of, drawn), **keywords)
    return parallel_step(
        partial(model_of, drawn), partial(tokens, *drawn.shape, drawn.ragged), **keywords
    )


class DropoutOnCpu(nn.Dropout):
    """With `rng="exact"` a step draws the CPU's masks on any device."""

    def forward(self, x):
        return super().forward(x.cpu()).to(x.device)


class Reference:
    """Eager PyTorch on one device. Under `precision`, a narrow copy of the model gives gradients to fp32 masters."""

    def __init__(self, drawn):
        self.masters, self.clip = (
            seeded(partial(model_of, drawn)).to(drawn.device),
            drawn.clip_grad_norm,
        )
        self.optimizer, self.start = (
            drawn.optimizer(self.masters),
            copy.deepcopy(self.masters.state_dict()),
        )
        self.dtype = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[
            drawn.precision
        ]
        self.scale = 2.0**16 if drawn.precision == "fp16" else 1.0
        computes_in = torch.bfloat16 if drawn.autocast else self.dtype
        self.rtol = RTOL if computes_in == torch.float32 else 4 * torch.finfo(computes_in).eps

    def model(self):
        model = copy.deepcopy(self.masters)
        for block in model.blocks:
            block.drop = DropoutOnCpu(block.drop.p)
        for parameter in model.parameters():
            parameter.data, parameter.grad = parameter.data.to(self.dtype), None
        return model

    def train(self, batch):
        """Returns the loss and the gradient norm."""
        model = self.model()
        loss = model(**moved(batch, self.masters.gain.device))
        (loss * self.scale).backward()
        for master, parameter in zip(self.masters.parameters(), model.parameters(), strict=True):
            master.grad = None if parameter.grad is None else parameter.grad.float() / self.scale
        trained = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        norm = self.clip and nn.utils.clip_grad_norm_(trained, self.clip)
        self.optimizer.step()
        return loss.detach(), norm

    def assert_same_weights(self, step):
        """Compares each weight's change since the start, which a tolerance on the weight itself could hide."""
        weights, expected = step.full_state_dict(), self.masters.state_dict()
        assert weights.keys() == expected.keys()
        for name, start in self.start.items():
            weight, change = weights[name].to(start.device), expected[name] - start
            wanted = expected[name]
            if not change.any():  # a step keeps no master of a weight that it does not train
                weight, wanted = weight.to(self.dtype), start.to(self.dtype)
            rounding = torch.finfo(torch.float32).eps * start.norm()
            assert (weight - wanted).norm() <= 2 * self.rtol * change.norm() + 2 * rounding, name


def call(step, drawn, batch):
    """With `local`, each `dp` coordinate but the last brings two rows, or what is left."""
    if not drawn.local:
        return step(batch)
    dp = drawn.mesh.size_for(AxisRole.DATA)
    ends = [min(len(batch["ids"]), 2 * at) for at in range(1, dp)]
    tensors = {key: value for key, value in batch.items() if torch.is_tensor(value)}
    parts = [
        batch | {key: value.tensor_split(ends)[at] for key, value in tensors.items()}
        for at in range(dp)
    ]
    if drawn.real:
        parts = parts[
            position_along(
                drawn.mesh.axes_for(AxisRole.DATA), drawn.mesh.coords(int(os.environ["RANK"]))
            )
        ]
    return step(parts, local=True)


def train(step, drawn, reference, shape, turn):
    batch = moved(seeded(partial(tokens, *shape, drawn.ragged), turn), drawn.batch_on)
    loss, norm = seeded(partial(reference.train, batch), turn)
    with drawn.around():
        actual = seeded(partial(call, step, drawn, batch), turn)
    assert_close(actual, loss, f"the loss of step {turn}", rtol=reference.rtol)
    if norm is not None:
        assert_close(step.grad_norm, norm, f"the gradient norm of step {turn}", rtol=reference.rtol)
    if drawn.skip_nonfinite:
        assert not step.skipped
        batch["factors"][-1] = math.inf
        call(step, drawn, batch)
        assert step.skipped
    reference.assert_same_weights(step)


def evaluate(step, reference, shape):
    ids = seeded(partial(tokens, *shape))["ids"]
    expected = reference.model().eval()(ids.to(reference.masters.gain.device)).detach()
    assert_close(
        step.evaluate(ids),
        expected,
        "the logits",
        atol=ATOL + reference.rtol * float(expected.abs().max()),
    )


def expectations(drawn, step):
    """What shows that the work was split: whether each claim applies, and whether it holds."""
    mesh, (rows, length) = drawn.mesh, drawn.shape
    if drawn.reads_values:
        yield (
            "the blocks are compiled",
            True,
            re.search(r"blocks\S+ +program", shardir.report_of(step.model)),
        )
        return
    ops = list(body_ops(step.program.module))
    products = [
        {axis.base_name for v in op.operands for axis in layout_of(v).split_axes}
        for op in ops
        if op.name == "aten.mm"
    ]
    places = {layout_of(op.results[0]).at for op in ops if op.name in ("aten.mm", "aten.embedding")}
    scatters = {axis.name for op in ops if op.name == "dist.reduce_scatter" for axis in op.axes}
    states = [
        step.local_state(rank)
        for rank in ([int(os.environ["RANK"])] if drawn.real else range(mesh.size))
    ]
    dp, whole = mesh.size_for(AxisRole.DATA), model_of(drawn)
    tp = (
        1 if drawn.plan == "auto" else mesh.size_of("tp")
    )  # the planner may find that so small a model gains nothing
    trained = next(
        name for name in ("blocks.0.down", "blocks.1.down") if not name.startswith(drawn.frozen)
    )
    slot = {
        sgd: "master" if drawn.precision else None,
        momentum: "momentum_buffer",
        factored: None,
    }.get(drawn.optimizer, "exp_avg")

    def held(name):
        return max(state[name].numel() if name in state else 0 for state in states)

    def is_cut(name, parts):
        """Parts may be uneven, as three heads are on two ranks."""
        return held(name) <= 1.5 * whole.get_parameter(f"{trained}.weight").numel() / parts

    yield (
        "dp splits every product",
        dp > 1 and rows > 1,
        all({"dp", "ep"} & axes for axes in products),
    )
    yield (
        "cp splits every product",
        mesh.has("cp") and not drawn.mixer,
        all("cp" in axes for axes in products),
    )
    yield (
        "keys go round a ring",
        drawn.context_parallel == "ring",
        any(op.name == "dist.shift" for op in ops),
    )
    yield (
        "mb splits every product",
        drawn.microbatches in (2, 3) and rows > dp,
        all("mb" in axes for axes in products),
    )
    too_few_rows = length == 2  # a rank's microbatch may have only these two tokens, or none
    too_few_rows |= bool(drawn.memory_limit) and rows < 4 * dp  # there a tile has two examples
    yield (
        "the head runs in tiles",
        drawn.tiles == 2 and not mesh.has("tp") and not mesh.has("cp") and not too_few_rows,
        any(op.name == "dist.tiles" for op in ops),
    )
    marks = {op.arg("my.negated") for op in ops if op.name == "aten.neg"}
    yield "added passes have run", drawn.passes and "sharded" in drawn.passes, {1, 2, 3} <= marks
    yield "tp splits the blocks", tp > 1, is_cut(f"{trained}.weight", tp)
    yield "tp splits the sequence", drawn.sequence_parallel, "tp" in scatters
    shards = (drawn.zero_group or dp * mesh.size_of("cp")) * tp
    yield (
        "ZeRO splits the optimizer",
        drawn.zero and slot,
        is_cut(f"{trained}.weight.{slot}", shards),
    )
    yield "ZeRO 3 splits the weights", drawn.zero == 3, is_cut(f"{trained}.weight", shards)
    is_split = any(
        op.name == "func.call" and op.callee.string_value().endswith(".weights") for op in ops
    )
    yield (
        "weight gradients run apart",
        drawn.schedule == "zero-bubble" and drawn.microbatches and rows > dp,
        is_split,
    )
    skips = drawn.skip_rows and drawn.backend != "cudagraphs" and not drawn.own_loop
    keeps_rows = drawn.mixer or drawn.experts or drawn.by_hand
    yield (
        "padding is skipped",
        skips and drawn.ragged and not keeps_rows and rows * length >= 24,
        skips and share_skipped(step) > 0,
    )
    own_experts = max(len(state.get("mixture.w1", ())) for state in states)
    yield (
        "ep splits the experts",
        drawn.experts,
        own_experts <= math.ceil(drawn.experts / mesh.size_of("ep")),
    )
    yield (
        "pp splits the layers",
        mesh.has("pp"),
        len(places) == mesh.size_of("pp") and () not in places,
    )


def run(seed, folder, real=False, slow=False, on_workers=False):
    training = draw(seed, TRAINING, real=real, slow=slow, pairs=real or on_workers)
    if seed in IN_FP32:
        training.precision, training.autocast = None, False
    first, second = (draw(f"{seed} {turn}", PLACEMENT, **vars(training)) for turn in range(2))
    print(f"seed {seed}:\n  first {vars(first)}\n  then {vars(second)}", flush=True)
    reference, step = Reference(training), step_of(first)
    rows, length = first.shape
    train(step, first, reference, first.shape, 0)
    train(step, first, reference, (rows + 1, length + 1), 1)
    train(step, first, reference, (rows + 2, length + 3), 4)
    evaluate(step, reference, second.shape)
    step.save(folder, extras=seed, background=first.background).result()
    resumed = step_of(second)
    assert resumed.load(folder) == seed
    for turn in (2, 3):
        train(resumed, second, reference, second.shape, turn)
    for drawn, its_step in ((first, step), (second, resumed)):
        for claim, applies, holds in expectations(drawn, its_step):
            assert holds or not applies, f"on {drawn.mesh}, it is not true that {claim}"


@pytest.mark.any_device
@pytest.mark.parametrize("seed", range(QUICK_SETS))
def test_a_few_sets(seed, tmp_path):
    run(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("seed", range(QUICK_SETS, QUICK_SETS + LONG_SETS))
def test_many_sets(seed, tmp_path):
    run(seed, tmp_path, slow=True)


@pytest.mark.any_device
@pytest.mark.parametrize("count", [REAL_SETS, pytest.param(30, marks=pytest.mark.slow)])
def test_sets_on_two_processes(count, tmp_path):
    output = script_on_processes(
        "tests.test_random_options", 2, tmp_path, 1000, 1000 + count, timeout=900
    )
    assert output.count("the set passed") == 2 * count


IN_FP32 = (2017, 2049)
"""Each of these seeds has a gradient that nearly cancels.

In bf16, eager PyTorch is then 5% off the true update, and so 7 to 9% off one that is just as good.
"""


@pytest.mark.any_device
@pytest.mark.parametrize(
    "seed", [2000, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2001, 2061))]
)
def test_sets_on_workers(seed, tmp_path, two_workers):
    run(seed, tmp_path, on_workers=True)


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        run(seed, Path(sys.argv[1]) / str(seed), real="RANK" in os.environ)
        print("the set passed", flush=True)
