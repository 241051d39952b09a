"""A patch of another library's private name fails loudly when a release has dropped that name."""

import importlib

import pytest
import torch

import shardir
from shardir import Mesh, ShardirError

PATCHED = [
    ("trl.trainer.utils", "_ChunkedLogProbFunction"),
    ("transformers.integrations.moe", "_weighted_sum"),
    ("transformers.utils.import_utils", "is_fake_tensor"),
]


def export():
    return shardir.export(torch.nn.Linear(2, 2), torch.ones(2, 2), Mesh(dp=2))


@pytest.mark.parametrize(("module", "name"), PATCHED)
def test_a_name_that_is_gone_is_named_with_its_release(module, name, monkeypatch):
    monkeypatch.delattr(importlib.import_module(module), name)
    with pytest.raises(
        ShardirError, match=rf"{module.partition('.')[0]} \d+\.\d+.* has no {module}\.{name}"
    ):
        export()


def test_a_release_from_before_the_name_needs_no_patch(monkeypatch):
    monkeypatch.delattr(importlib.import_module("trl.trainer.utils"), "_ChunkedLogProbFunction")
    monkeypatch.setattr("trl.__version__", "0.9.6")
    assert "aten." in str(export())
