"""Distributed tensors: this rank's shards, and reductions over ranks."""

from gradkeel._distributed.matrices import MatrixShard, on_one_rank_each
from gradkeel._distributed.partitions import partition_peers
from gradkeel._distributed.reductions import (
    add_up_shards,
    reduce_norm,
    reduce_shard_norms,
    reduce_table,
)
from gradkeel._distributed.shards import (
    finish_reductions,
    first_element,
    is_distributed,
    is_elsewhere,
    is_placed_like,
    layout_of,
    local,
    shard_like,
    shards_if_alike,
    whole,
)

__all__ = [
    "MatrixShard",
    "add_up_shards",
    "finish_reductions",
    "first_element",
    "is_distributed",
    "is_elsewhere",
    "is_placed_like",
    "layout_of",
    "local",
    "on_one_rank_each",
    "partition_peers",
    "reduce_norm",
    "reduce_shard_norms",
    "reduce_table",
    "shard_like",
    "shards_if_alike",
    "whole",
]
