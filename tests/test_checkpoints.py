"""Checkpoints in the simulator. test_processes.py has those that need real processes."""

import errno
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardir
from shardir import Mesh, ShardirError
from shardir.checkpoint import chunks, reader
from tests.models import Weighted, Words, words
from tests.parity import (
    adamw,
    assert_close,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)

GRID = Mesh(dp=2, tp=2)
EXACTLY = {"rtol": 0, "atol": 0}


def build(mesh=GRID, model=Words, optimizer=adamw, **options):
    return parallel_step(model, words, mesh, optimizer, **{"plan": "megatron", **options})


def everything(step):
    return [
        {k: v.clone() for k, v in step.local_state(rank).items()}
        for rank in range(step.program.mesh.size)
    ]


@pytest.mark.parametrize("options", [{"zero": 1}, {"rng": "exact", "precision": "fp16"}])
def test_resuming_on_the_same_mesh_is_exact(tmp_path, options):
    batches = [words() for _ in range(6)]
    first = build(model=lambda: Words(dropout=0.3), **options)
    for batch in batches[:3]:
        first(batch)
    first.save(tmp_path)
    losses = [first(batch) for batch in batches[3:]]
    second = build(model=lambda: (torch.manual_seed(7), Words(dropout=0.3))[1], **options)
    second.load(tmp_path)
    assert [second(batch) for batch in batches[3:]] == losses
    assert_close(everything(second), everything(first), **EXACTLY)


def test_resuming_on_other_meshes_matches_eager(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    monkeypatch.setattr(reader, "KEPT_BYTES", 1000)
    eager = eager_step(Words, adamw)
    route = [
        (GRID, 1),
        (Mesh(dp=3), 3),
        (Mesh(pp=2, tp=2), None),
        (Mesh(tp=4, dp=3), 2),
        (Mesh(dp=1), None),
    ]
    for leg, (mesh, zero) in enumerate(route):
        step = build(mesh, zero=zero)
        if leg:
            step.load(tmp_path)
        assert_same_steps(step, eager, words, [2 * leg, 2 * leg + 1])
        step.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("mesh", [Mesh(dp=1), Mesh(dp=2), Mesh(pp=2, tp=2)], ids=repr)
def test_a_step_with_microbatches_saves_every_shard(tmp_path, mesh):
    step, eager = build(mesh, microbatches=2), eager_step(Words, adamw)
    assert_same_steps(step, eager, words, [0])
    step.save(tmp_path)
    resumed = build(Mesh(dp=3))
    resumed.load(tmp_path)
    assert_same_steps(resumed, eager, words, [1, 2])


def test_masters_carry_over_between_precisions(tmp_path):
    low, full = build(precision="bf16", zero=1), build(Mesh(dp=1))
    low(words())
    low.save(tmp_path)
    full.load(tmp_path)
    assert_close(
        full.full_state_dict()["embed.weight"], low.full_state_dict()["embed.weight"], **EXACTLY
    )
    full(words())
    full.save(tmp_path)
    low.load(tmp_path)
    assert_close(
        low.local_state(3)["blocks.0.norm.bias"],
        full.full_state_dict()["blocks.0.norm.bias"].bfloat16(),
        **EXACTLY,
    )


def test_hyperparameters_and_extras_come_back(tmp_path):
    def begin():
        model = Words()
        optimizer = adamw(model)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
        return (
            shardir.parallelize(model, words(), Mesh(dp=2), optimizer=optimizer),
            optimizer,
            scheduler,
        )

    step, optimizer, scheduler = begin()
    step(words())
    scheduler.step()
    optimizer.param_groups[0]["betas"] = (0.8, 0.9)
    step.save(tmp_path, extras={"scheduler": scheduler.state_dict(), "row": 40})
    step, optimizer, _ = begin()
    assert step.load(tmp_path) == {"scheduler": scheduler.state_dict(), "row": 40}
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (
        1e-3 * 0.1,
        (0.8, 0.9),
    )
    with pytest.raises(ShardirError, match="extras may hold only"):
        step.save(tmp_path, extras=scheduler)


def test_saving_does_not_change_training(tmp_path):
    model, ones = Weighted(w=0.0), torch.ones(2)
    step = shardir.parallelize(
        model, ones, Mesh(dp=2), optimizer=torch.optim.Adam(model.parameters(), lr=1.0)
    )
    step.save(tmp_path)
    step(ones)
    assert step.full_state_dict()["w"].item() == pytest.approx(-1)


def test_padding_stays_out_of_a_checkpoint(tmp_path):
    def on(ranks):
        model = Weighted(a=torch.arange(5), b=torch.arange(3))
        options = {
            "zero": 3,
            "loss": lambda model, x: x.mean() * (model.a.square().sum() + model.b.square().sum()),
        }
        return shardir.parallelize(
            model, torch.ones(4), Mesh(dp=ranks), optimizer=adamw(model), **options
        )

    four, two = on(4), on(2)
    four(torch.ones(4))
    four.save(tmp_path)
    two.load(tmp_path)
    for name, size in (("a.exp_avg", 5), ("b.exp_avg", 3)):
        assert_close(
            torch.cat([two.local_state(rank)[name] for rank in range(2)]), 0.2 * torch.arange(size)
        )


def test_a_save_in_the_background_holds_the_state_of_its_start(tmp_path):
    step = build(zero=1)
    before, future = everything(step), step.save(tmp_path, background=True)
    step(words())
    future.result()
    step.load(tmp_path)
    assert_close(everything(step), before, **EXACTLY)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A step, and a checkpoint from one step ago."""
    step, path = build(zero=1), tmp_path_factory.mktemp("checkpoint")
    step(words())
    step.save(path)
    weights = step.full_state_dict()
    step(words())
    return step, path, weights


@pytest.fixture
def step(trained):
    return trained[0]


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "copy")


def assert_refused(step, path, message):
    before = everything(step)
    with pytest.raises(ShardirError, match=message):
        step.load(path)
    assert_close(everything(step), before, **EXACTLY)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_tools_read_ours_and_replicas_are_written_once(trained, tmp_path):
    _, path, weights = trained
    dcp_to_torch_save(path, tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert_close({name: whole[name] for name in weights}, weights, **EXACTLY)
    assert whole["embed.weight.exp_avg"].shape == (13, 10)
    for entry in dcp.FileSystemReader(path).read_metadata().state_dict_metadata.values():
        assert (
            not hasattr(entry, "size")
            or sum(chunk.sizes.numel() for chunk in entry.chunks) == entry.size.numel()
        )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "nest",
    [lambda m, o: m, lambda m, o: {"app": {"model": m, "optim": o}}, lambda m, o: m | {"o": o}],
)
def test_we_read_the_weights_that_torch_saved(tmp_path, nest):
    eager, step = eager_step(Words, adamw), build(lazy=True)
    eager(words())
    dcp.save(nest(eager.model.state_dict(), eager.optimizer.state_dict()), checkpoint_id=tmp_path)
    step.load(tmp_path)
    assert_close(step.full_state_dict(), eager.model.state_dict(), **EXACTLY)


def test_safetensors_in_and_out(step, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    step.save_pretrained(tmp_path / "one")
    tensors = load_file(tmp_path / "one/model.safetensors")
    assert_close(
        tensors | {"head.weight": tensors["embed.weight"]}, step.full_state_dict(), **EXACTLY
    )
    homes = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file(
            {name: tensors[name].bfloat16() for name in homes if homes[name] == file},
            tmp_path / file,
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    other = build(Mesh(dp=3), lazy=True, zero=3)
    other.load(tmp_path / "one")
    assert_close(other.full_state_dict(), step.full_state_dict(), **EXACTLY)
    other.load(tmp_path)
    assert_close(other.full_state_dict()["gain"], tensors["gain"].bfloat16().float(), **EXACTLY)
    os.truncate(
        tmp_path / "part-1.safetensors", (tmp_path / "part-1.safetensors").stat().st_size - 1
    )
    assert_refused(other, tmp_path, "part-1.safetensors is truncated")


@pytest.mark.parametrize("pattern", [".metadata", "*.json", "*.distcp"])
def test_a_damaged_file_is_named(step, folder, pattern):
    (file,) = folder.glob(pattern)
    data, middle = file.read_bytes(), file.stat().st_size // 2
    for damaged in (
        data[:middle],
        b"",
        data + b"x",
        data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :],
    ):
        file.write_bytes(damaged)
        assert_refused(step, folder, file.name)
    file.unlink()
    assert_refused(step, folder, file.name)


def test_a_newer_version_is_refused(step, folder):
    (file,) = folder.glob("*.json")
    file.write_text(json.dumps({"version": 2}))
    assert_refused(step, folder, "format version 2")


def test_another_models_checkpoint_is_refused(folder, tmp_path):
    assert_refused(build(Mesh(dp=1), lambda: Words(width=8)), folder, r"has the shape \[10\] in")
    build(Mesh(dp=1), lambda: Words(tied=False)).save(tmp_path / "untied")
    assert_refused(build(Mesh(dp=1)), tmp_path / "untied", "tied in the model, but differ")
    assert_refused(build(Mesh(dp=1)), tmp_path / "nothing", "no such folder")


def test_another_optimizers_checkpoint_gives_its_weights_on_request(trained):
    step = build(Mesh(dp=1), optimizer=sgd)
    assert_refused(step, trained[1], "weights_only=True")
    step.load(trained[1], weights_only=True)
    assert_close(step.full_state_dict(), trained[2], **EXACTLY)


def test_a_parameter_that_was_frozen_starts_with_fresh_moments(trained):
    step = build(Mesh(dp=1), lambda: Words().requires_grad_())
    step(words())
    step.load(trained[1])
    assert (step.local_state()["gain.step"], step.local_state()["embed.weight.step"]) == (0, 1)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(step, folder):
    (folder / ".metadata").write_bytes(pickle.dumps(Touch(folder / "ran")))
    assert_refused(step, folder, "no part of a checkpoint")
    assert not (folder / "ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_loading_stays_in_the_folder(step, tmp_path):
    dcp.save(seeded(Words).state_dict(), checkpoint_id=(inside := tmp_path / "inside"))
    (inside / "__0_0.distcp").rename(tmp_path / "outside")
    (inside / "__0_0.distcp").symlink_to(tmp_path / "outside")
    assert_refused(step, inside, "outside the folder")
    metadata = pickle.loads((inside / ".metadata").read_bytes())
    for path in ("../outside", str(tmp_path / "outside")):
        for info in metadata.storage_data.values():
            info.relative_path = path
        (inside / ".metadata").write_bytes(pickle.dumps(metadata))
        assert_refused(step, inside, "outside the folder")


@pytest.mark.parametrize("syncs", range(3))
def test_a_full_disk_leaves_the_earlier_checkpoint(step, folder, monkeypatch, syncs):
    calls = itertools.count()

    def fsync(_):
        if next(calls) >= syncs:
            raise OSError(errno.ENOSPC, "No space left on device")

    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ShardirError, match=f"cannot write {folder}.*No space left"):
        step.save(folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_an_unwritable_folder_is_named(step, tmp_path):
    (tmp_path / "file").touch()
    for save in (step.save, step.save_pretrained):
        with pytest.raises(ShardirError, match=r"cannot create the folder .*file/below"):
            save(tmp_path / "file/below")
