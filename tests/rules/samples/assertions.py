"""The op that raises unless its operand is true."""

import torch

from tests.rules.samples.base import own, samples


@samples("assert")
def assert_():
    yield own("assert", [torch.tensor(True)], torch.tensor(True), error="ValueError", message="no")
