"""Every option of a compile, each defined once.

A field of `Options` is a keyword of `parallelize`, `export`, `check` and `rank_meshes`. Unless
tracing uses it up, it is also an option of the pass `auto-parallel`, and so of `shardir-opt`.
Passes read it as `options_of(module).name`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

from shardir.options.added_passes import PassesByPoint, PassItem
from shardir.options.axis_role import AxisRole
from shardir.options.cluster import Cluster
from shardir.options.kinds import (
    AUTO,
    Bytes,
    Count,
    CountOrAuto,
    CountsByModule,
    DynamicDims,
    Hardware,
    InputLayouts,
    Kind,
    ModuleNames,
    OneOf,
    PlanChoice,
    PositiveNumber,
    ScheduleChoice,
    Seconds,
    SomeOf,
)


class Option(NamedTuple):
    """The definition of one option: how its value is checked, its help, and where it applies."""

    kind: Kind
    help: str
    default: Any = None
    needs_axis: AxisRole | None = None
    """The role of the mesh axis without which the option cannot be turned on."""
    training_only: bool = False
    """Programs for evaluation take the default."""
    traced: bool = False
    """It shapes the trace, so no pass can change it."""
    stored: bool = True
    """The program keeps it, as the attribute `shardir.<name>`."""


def _option(kind: Kind, help: str, **details: Any) -> Any:
    option = Option(kind, help, **details)
    return field(default=option.default, metadata={"option": option})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a compile, checked.

    `None` gives an option its default, and a default of `None` leaves the choice to the passes.
    """

    plan: str | Mapping[str, str] | None = _option(
        PlanChoice("auto", "megatron"),
        'how parameters are split: "auto", "megatron", or a dict from name globs to styles and '
        "layouts",
    )
    inputs: Mapping[Any, str] | None = _option(
        InputLayouts(),
        "the layouts of the batch's tensors, by key or position; by default `dp` and `ep` split "
        "dim 0 and `cp` dim 1",
        traced=True,
        stored=False,
    )
    dynamic: bool | Mapping[Any, Any] | None = _option(
        DynamicDims(),
        "the batch's dims whose sizes vary, with their bounds, as in `{0: 64, 1: (8, 2048)}`, "
        "perhaps by input; True for all that can. By default a dim or a number becomes dynamic "
        "when it first changes, and with False never",
        traced=True,
        stored=False,
    )
    sequence_parallel: bool = _option(
        OneOf(False, True),
        "splits activations by sequence between the tensor-parallel regions",
        default=False,
        needs_axis=AxisRole.TENSOR,
    )
    context_parallel: str | None = _option(
        OneOf("ring", "ulysses", "gather"),
        'how attention runs over `cp`: "ring", "ulysses" or "gather"; by default the one '
        "predicted to be fastest",
        needs_axis=AxisRole.CONTEXT,
    )
    zero: int | None = _option(
        OneOf(0, 1, 2, 3),
        "the ZeRO stage, 0 to 3; by default 0, or what `memory_limit` needs",
        needs_axis=AxisRole.ZERO,
        training_only=True,
    )
    zero_group: int | None = _option(
        Count(most=1 << 16),
        "ZeRO shards within groups of this many neighbouring data ranks, and the groups hold "
        "copies; by default all",
        needs_axis=AxisRole.ZERO,
    )
    precision: str | None = _option(
        OneOf("bf16", "fp16"),
        '"bf16" or "fp16", with fp32 master weights; fp16 adds dynamic loss scaling',
        traced=True,
    )
    master_grad: bool = _option(
        OneOf(False, True),
        "accumulates and reduces gradients in fp32",
        default=False,
        training_only=True,
    )
    clip_grad_norm: float | None = _option(
        PositiveNumber(),
        "the limit of the global gradient norm; `math.inf` only measures it",
        training_only=True,
        traced=True,
        stored=False,
    )
    skip_nonfinite: bool = _option(
        OneOf(False, True),
        "skips the update when the gradient norm is NaN or infinite, as fp16 always does",
        default=False,
        training_only=True,
        traced=True,
    )
    microbatches: int | str | None = _option(
        CountOrAuto(most=1 << 16),
        'the number of parts that a rank accumulates its batch in, by default 1; "auto" takes the '
        "fastest that fits",
    )
    stages: tuple[str, ...] | None = _option(
        ModuleNames(),
        "the modules that begin pipeline stages 1, 2, ...; by default the stages are balanced by "
        "cost",
        needs_axis=AxisRole.PIPELINE,
    )
    schedule: str | None = _option(
        ScheduleChoice("1f1b", "gpipe", "interleaved", "zero-bubble"),
        'the pipeline schedule: "1f1b", "gpipe", "interleaved", "zero-bubble", or calls such as '
        '"0F0 0F1 0B0 0B1"; by default 1F1B, interleaved if `stages` needs it',
    )
    recompute: tuple[str, ...] | None = _option(
        ModuleNames(),
        'globs of the modules whose activations the backward pass computes again; "auto", the '
        "default under `memory_limit`, chooses tensor by tensor",
        training_only=True,
    )
    tiles: Mapping[str, int] | None = _option(
        CountsByModule(most=1 << 12),
        "the number of tiles that heads with their losses and MLPs run in, or a dict from module "
        "globs to numbers; by default 1, or what `memory_limit` needs",
        training_only=True,
    )
    offload: tuple[str, ...] | None = _option(
        SomeOf("optimizer", "weights", "activations"),
        'what rests in the pinned memory of the host: a list of "optimizer", "weights" and '
        '"activations"; by default nothing, or what `memory_limit` needs',
    )
    skip_rows: bool = _option(
        OneOf(False, True),
        "leaves out the rows of a batch that cannot change the result, computes equal prefixes "
        "once, and gives the ranks equal work",
        default=True,
    )
    rng: str = _option(
        OneOf("shard", "exact"),
        '"shard": replicas agree and shards are independent. "exact": the random numbers of eager '
        "PyTorch on the CPU",
        default="shard",
        traced=True,
    )
    memory_limit: int | None = _option(
        Bytes(),
        'the bytes that a device may use, as a number or as "80GB"',
        training_only=True,
    )
    cluster: Cluster | None = _option(  # noqa: RUF009
        Hardware(),
        "the hardware that costs are predicted for: a preset, a calibration file or a `Cluster`; "
        'by default "h100", or without a mesh the devices that are present',
    )
    time_limit: float | None = _option(
        Seconds(),
        "the seconds after which a search for a mesh, a plan or savings settles for the best so "
        "far that fits; by default 30",
    )
    passes: Mapping[str, tuple[PassItem, ...]] | None = _option(
        PassesByPoint(),
        "passes of your own, as a list or a pipeline's text, which run before planning; or a dict "
        'with such for the points "imported", "sharded" and "lowered"',
        stored=False,  # `dialects/pending.py` keeps them until they have run
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            checked = option.default if value is None else option.kind.checked(name, value)
            object.__setattr__(self, name, checked)

    @property
    def fixed_microbatches(self) -> int | None:
        """The number of microbatches, or None if it is unset or `plan` has yet to choose it."""
        return None if isinstance(self.microbatches, str) else self.microbatches

    @property
    def recomputed_modules(self) -> tuple[str, ...]:
        """The globs of the modules that the user wants computed again."""
        return () if self.recompute in (None, (AUTO,)) else self.recompute or ()

    @property
    def drops_tensors(self) -> bool:
        """Whether the compiler chooses what the backward pass computes again."""
        if self.recompute is None:
            return self.memory_limit is not None
        return self.recompute == (AUTO,)

    @property
    def chooses_tiles(self) -> bool:
        """Whether the compiler chooses the numbers of tiles."""
        return self.tiles is None and self.memory_limit is not None

    @property
    def chooses_offload(self) -> bool:
        """Whether the compiler chooses what rests on the host."""
        has_link = Cluster.of(self.cluster).host_bandwidth > 0
        return self.offload is None and self.memory_limit is not None and has_link

    def given(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults."""
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: value for name, value in values.items() if value != OPTIONS[name].default}

    @property
    def may_skip(self) -> bool:
        """Whether a step whose gradient norm is not finite leaves out the update."""
        return self.skip_nonfinite or self.precision == "fp16"

    def for_evaluation(self) -> Self:
        """Returns these options, with the defaults for those that only training has."""
        unset = {name: None for name, option in OPTIONS.items() if option.training_only}
        return replace(self, **unset)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options)}

FOR_ANY_MODEL = ("backend", "cluster", "device", "rng", "timeout", "zero", "zero_group")
"""The keywords that hold for a model of any architecture, and leave its numbers as they are."""
