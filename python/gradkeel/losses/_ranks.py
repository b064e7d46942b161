"""Agreeing among ranks, so that all stop together."""

import dataclasses

import torch
import torch.distributed as dist

from gradkeel._compat.wrappers import Peers
from gradkeel.losses._blame import OTHER_RANK
from gradkeel.losses._results import LossReport


def on_any_rank(condition: bool, peers: Peers | None) -> bool:
    if peers is None:
        return condition
    flag = torch.tensor(int(condition), device=peers.device)
    dist.all_reduce(flag, dist.ReduceOp.MAX, group=peers.group)
    return bool(flag)


def shared_report(report: LossReport, peers: Peers | None) -> LossReport:
    """Return every rank's faults, with the figures of the first rank that has one."""
    if peers is None or not on_any_rank(not report.ok, peers):
        return report
    reports = [report] * dist.get_world_size(peers.group)
    dist.all_gather_object(reports, report, group=peers.group)
    ranks = dist.get_process_group_ranks(peers.group)
    faults = [
        dataclasses.replace(fault, rank=rank)
        for rank, each in zip(ranks, reports, strict=True)
        for fault in each.faults
    ]
    # A rank that only received the bad values is not the one to look at.
    faults = [x for x in faults if f"came in with {OTHER_RANK}" not in x.message] or faults
    first = min(faults, key=lambda fault: (not fault._spoils_gradient, fault.kind == "no_grad"))
    shown = reports[ranks.index(first.rank or 0)]
    notes = (*shown.notes, f"The figures are those of rank {first.rank}.")
    return dataclasses.replace(shown, faults=faults, notes=notes)


def is_first_rank(peers: Peers | None) -> bool:
    return peers is None or dist.get_rank(peers.group) == 0
