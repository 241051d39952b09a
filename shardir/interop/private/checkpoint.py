"""The private parts of `torch.distributed.checkpoint` that its `.metadata` format holds.

That package takes a second to import, so only a save imports this module.
"""

from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo

__all__ = ["CURRENT_DCP_VERSION", "StorageInfo"]
