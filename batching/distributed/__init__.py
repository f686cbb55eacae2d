"""One batch over the ranks of `torch.distributed`."""

from batching.distributed.shards import shard

__all__ = ["shard"]
