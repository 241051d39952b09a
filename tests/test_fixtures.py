"""Programs and checkpoints of every format version still open, and train on as eager PyTorch did."""

import gzip
import json

import pytest
import torch

from shardir import Mesh, Program, Step, parallelize
from tests.fixtures.make_programs import CASES, LOCALIZED, Decoder, momentum
from tests.parity import ROOT, seeded

PROGRAMS = ROOT / "tests/fixtures/v1/programs"
EXPECTED = json.loads((PROGRAMS / "expected.json").read_text())
BATCH, WEIGHTS = (
    {name: torch.tensor(x) for name, x in EXPECTED[part].items()} for part in ("batch", "weights")
)
ROUNDING = {"bf16": 2e-2, "fp16": 2e-3}
"""The stored losses are those of fp32."""


@pytest.mark.parametrize("version", ["v1"])
def test_training_carries_on_from_a_kept_program_and_checkpoint(version):
    folder = ROOT / "tests/fixtures" / version
    expected = json.loads((folder / "expected.json").read_text())
    blank = {name: torch.zeros(shape) for name, shape in expected["shapes"].items()}
    step = Step(Program.parse((folder / "program.mlir").read_text()), state=blank)
    assert step.load(folder / "checkpoint") == {"steps": 1}
    batch = {name: torch.tensor(values) for name, values in expected["batch"].items()}
    assert [step(batch).item() for _ in expected["losses"]] == pytest.approx(
        expected["losses"], rel=1e-5
    )


def stored(case, form):
    return Program.parse(gzip.decompress((PROGRAMS / f"{case}.{form}.mlir.gz").read_bytes()))


def assert_trains_as_eager(step, case):
    expected = EXPECTED["losses"][case]
    losses = [seeded(lambda: step(BATCH), index).item() for index in range(len(expected))]
    assert losses == pytest.approx(expected, rel=ROUNDING.get(case, 1e-5))


@pytest.mark.parametrize("form", ["exported", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_a_stored_program_trains_to_the_eager_losses(case, form):
    is_lazy = CASES[case][1].get("lazy")
    assert_trains_as_eager(Step(stored(case, form), state=None if is_lazy else WEIGHTS), case)


@pytest.mark.parametrize("case", LOCALIZED)
def test_a_stored_local_program_opens_and_prints(case):
    text = str(stored(case, "localized"))
    assert f"shardir.rank = {LOCALIZED[case]}" in text and str(Program.parse(text)) == text


def test_a_stored_plan_and_cluster_steer_a_new_compile():
    plan, model = json.loads((PROGRAMS / "plan.json").read_text()), Decoder()
    model.load_state_dict(WEIGHTS)
    cluster = str(PROGRAMS / "cluster.json")
    step = parallelize(
        model, BATCH, Mesh(tp=2), optimizer=momentum(model), plan=plan, cluster=cluster
    )
    assert step.program.plan == plan and 'name = "stored"' in str(step.program)
    assert_trains_as_eager(step, "recompute")
