"""What the worlds have in common whose one Python drives all the ranks."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from shardir.comm.in_step.blocks import Details, OpenBlock
from shardir.comm.interrupts import signals_held
from shardir.dialects.dist.layout import Layout

T = TypeVar("T")


class Alone:
    """The half of a `World` that keeps callers in step, for a caller that has no others."""

    runs_all_ranks = True

    @contextmanager
    def in_step(
        self,
        name: str,
        details: Details | None = None,
        *,
        numbered: bool = False,
        restores: bool = False,
        saves: bool = False,
    ) -> Generator[OpenBlock]:
        # One caller drives all the ranks, so they cannot differ. Only a signal handler could get in
        # the way.
        with signals_held() if saves or restores else nullcontext():
            yield OpenBlock(restores=restores)

    def all_alike(self, name: str, value: Callable[[], object], *, numbered: bool = False) -> bool:
        return True

    def unchecked(self) -> AbstractContextManager[OpenBlock]:
        return nullcontext(OpenBlock())

    def patiently(self) -> AbstractContextManager[None]:
        return nullcontext()

    def expect_equal(self, name: str, value: object, advice: str, team: int | None = None) -> None:
        pass

    def require_readable(self, layout: Layout) -> None:
        pass

    def close(self) -> None:
        pass

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def side_channel(self) -> Callable[[Any], list[Any]]:
        return self.all_gather_object

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor
