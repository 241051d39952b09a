"""Making a step fail in the middle."""

from shardir.interop.private import kernels


def fail_next_update(error):
    """The next SGD update in this process changes some weights, and then raises `error`."""
    real = kernels.fused_sgd_

    def update(*arguments, **options):
        kernels.fused_sgd_ = real
        real(*arguments, **options)
        raise error

    kernels.fused_sgd_ = update
