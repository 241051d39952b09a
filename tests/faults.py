"""Making a step fail in the middle."""

from contextlib import contextmanager
from unittest import mock

from shardir.backend.kernels import optimizers


@contextmanager
def fallible_sgd():
    """Gives a list of errors. The update of a step that is compiled in the block raises any that is put there."""
    real, errors = optimizers.sgd, []

    def update(*arguments, **options):
        if errors:
            raise errors.pop()
        real(*arguments, **options)

    with mock.patch.object(optimizers, "sgd", update):
        yield errors
