"""Combines the results of all ranks, so that they decide alike and share one report."""

import dataclasses
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gradkeel._compat.wrappers import Peers
from gradkeel.losses._debugger.blame import OTHER_RANK
from gradkeel.losses._debugger.norms import total_norm
from gradkeel.losses._debugger.results import Fault, LossReport


def on_any_rank(condition: bool, peers: Peers | None) -> bool:
    if peers is None:
        return condition
    flag = torch.tensor(int(condition), device=peers.device)
    dist.all_reduce(flag, dist.ReduceOp.MAX, group=peers.group)
    return bool(flag)


def first_of_any_rank(message: str | None, peers: Peers | None) -> str | None:
    """Return the message of the first rank that has one, with the number of that rank."""
    if peers is None or not on_any_rank(message is not None, peers):
        return message
    messages = [message] * dist.get_world_size(peers.group)
    dist.all_gather_object(messages, message, group=peers.group)
    ranks = dist.get_process_group_ranks(peers.group)
    return next(f"{x} (on rank {rank})" for rank, x in zip(ranks, messages, strict=True) if x)


def norm_and_verdict(share: float, has_bad_value: bool, peers: Peers) -> tuple[float, bool]:
    """Return the total gradient norm and whether any rank has a fault, with one all_gather."""
    own = torch.tensor([share, has_bad_value], dtype=torch.float64, device=peers.device)
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size(peers.group))]
    dist.all_gather(rows, own, group=peers.group)
    shares, flags = torch.stack(rows).T.tolist()
    norm = total_norm(shares)
    return norm, any(flags) or not math.isfinite(norm)


def shared_report(report: LossReport, peers: Peers | None) -> LossReport:
    """Return every rank's faults, with the statistics of the first rank that has one."""
    if peers is None or not on_any_rank(not report.ok, peers):
        return report
    reports = [report] * dist.get_world_size(peers.group)
    dist.all_gather_object(reports, report, group=peers.group)
    faults = _by_origin(dict(zip(dist.get_process_group_ranks(peers.group), reports, strict=True)))
    # A rank that only received the bad values is not the one to look at.
    faults = [x for x in faults if f"came from {OTHER_RANK}" not in x[1].message] or faults
    witness, _ = min(faults, key=lambda x: (not x[1]._has_bad_gradient, x[1].kind == "no_grad"))
    shown = reports[dist.get_group_rank(peers.group, witness)]
    notes = (*shown.notes, f"The values and gradient norms shown are from rank {witness}.")
    return dataclasses.replace(shown, faults=[fault for _, fault in faults], notes=notes)


def _by_origin(reports: dict[int, LossReport]) -> list[tuple[int, Fault]]:
    """Return one (reporting rank, fault) pair for each term and each rank of origin."""
    seen: dict[tuple[int, str | None], list[tuple[int, Fault]]] = {}
    for witness, report in reports.items():
        for fault in report.faults:
            origin = witness if fault.rank is None else fault.rank
            own = witness, dataclasses.replace(fault, rank=origin)
            seen.setdefault((origin, fault.term), []).append(own)
    return [_best_account(seen[key]) for key in sorted(seen, key=lambda key: key[0])]


def _best_account(accounts: Sequence[tuple[int, Fault]]) -> tuple[int, Fault]:
    """Prefer a fault with a bad gradient, and then the one reported by the rank of origin."""
    return min(accounts, key=lambda x: (not x[1]._has_bad_gradient, x[0] != x[1].rank))


def is_first_rank(peers: Peers | None) -> bool:
    return peers is None or dist.get_rank(peers.group) == 0
