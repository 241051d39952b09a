"""Programs and checkpoints of every format version still open, and train on as eager PyTorch did."""

import gzip
import json

import pytest
import torch

from shardir import Mesh, Program, Step, parallelize
from tests.fixtures.make_programs import CASES, LOCALIZED, Decoder, momentum
from tests.parity import ROOT, seeded

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = {
    version: json.loads((FIXTURES / version / "programs/expected.json").read_text())
    for version in ("v1", "v2")
}
STORED = [(version, case) for version, each in EXPECTED.items() for case in each["losses"]]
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


def stored(version, case, form):
    path = FIXTURES / version / f"programs/{case}.{form}.mlir.gz"
    return Program.parse(gzip.decompress(path.read_bytes()))


def tensors(version, part):
    return {name: torch.tensor(x) for name, x in EXPECTED[version][part].items()}


def assert_trains_as_eager(step, version, case):
    expected, batch = EXPECTED[version]["losses"][case], tensors(version, "batch")
    losses = [seeded(lambda: step(batch), index).item() for index in range(len(expected))]
    assert losses == pytest.approx(expected, rel=ROUNDING.get(case, 1e-5))


@pytest.mark.parametrize("form", ["exported", "compiled"])
@pytest.mark.parametrize(("version", "case"), STORED)
def test_a_stored_program_trains_to_the_eager_losses(version, case, form):
    weights = None if CASES[case][1].get("lazy") else tensors(version, "weights")
    assert_trains_as_eager(Step(stored(version, case, form), state=weights), version, case)


@pytest.mark.parametrize("version", EXPECTED)
@pytest.mark.parametrize("case", LOCALIZED)
def test_a_stored_local_program_opens_and_prints(version, case):
    text = str(stored(version, case, "localized"))
    assert f"shardir.rank = {LOCALIZED[case]}" in text and str(Program.parse(text)) == text


@pytest.mark.parametrize("version", EXPECTED)
def test_a_stored_plan_and_cluster_steer_a_new_compile(version):
    folder, model = FIXTURES / version / "programs", Decoder()
    plan, cluster = json.loads((folder / "plan.json").read_text()), str(folder / "cluster.json")
    model.load_state_dict(tensors(version, "weights"))
    options = dict(optimizer=momentum(model), plan=plan, cluster=cluster)
    step = parallelize(model, tensors(version, "batch"), Mesh(tp=2), **options)
    assert step.program.plan == plan and 'name = "stored"' in str(step.program)
    assert_trains_as_eager(step, version, "recompute")
