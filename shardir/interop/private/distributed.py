"""The private APIs of `torch.distributed` that the runtime uses."""

from torch.distributed import distributed_c10d


def abort_default_group() -> None:
    """Ends the process group as `destroy_process_group()` does, but waits for no other rank."""
    distributed_c10d._abort_process_group()
