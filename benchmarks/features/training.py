"""The races of a feature that changes how a step trains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from benchmarks.features.trainers import trainers_for
from benchmarks.interfaces import own_loop, parallelized
from benchmarks.models import Workload
from benchmarks.race import TOLERANCE, WARM_UP, laps
from benchmarks.trainer_race import trainer_laps


@dataclass(frozen=True)
class Training:
    peer_name: str
    peer: Callable[[Workload], Callable]
    """Builds the peer's step."""
    axis: str = "dp"
    options: Mapping = field(default_factory=dict)
    adapt: Callable[[Workload], Workload] = lambda workload: workload
    model: Callable[[Workload], object] = Workload.model
    batch: Callable[[Workload, int], Mapping] = Workload.batch
    stock_trainer: Mapping | None = field(default_factory=dict)
    """The training arguments that stand for `options`, or None if DDP cannot split the batch."""
    tolerance: float = TOLERANCE

    def races(self, workload, rounds, folder):
        workload = self.adapt(workload)
        make_model = partial(self.model, workload)
        make_batch = partial(self.batch, workload)
        steps = {
            "peer": self.peer(workload),
            "parallelize": parallelized(make_model(), make_batch(0), self.axis, **self.options),
            "distribute": own_loop(make_model(), self.axis, **self.options),
        }
        yield laps(steps, make_batch, rounds, tolerance=self.tolerance)
        if self.stock_trainer is not None:
            batches = [make_batch(turn) for turn in range(WARM_UP + rounds)]
            trainers = trainers_for(
                make_model, batches, folder, self.axis, self.options, self.stock_trainer
            )
            yield trainer_laps(trainers, WARM_UP, self.tolerance)
