"""The private state of torch's profiler."""

from torch.autograd import profiler


def is_profiling() -> bool:
    """Returns whether any thread is recording.

    The public query sees only the calling thread, and so no simulated rank.
    """
    return profiler._is_profiler_enabled
