"""The private APIs of `torch.distributed` that the runtime uses."""

from torch.distributed import distributed_c10d


def abort_default_group() -> None:
    """Like `destroy_process_group()`, but NCCL waits for no other rank."""
    distributed_c10d._abort_process_group()
