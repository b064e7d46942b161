"""plan_memory. Each plan's own code is run on a real model, and the allocator is the oracle."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

from gradkeel import BGEAdam, analyze_graph, capture_graph
from gradkeel.graph import plan_memory, read_budget
from gradkeel.graph._planning.setups import Setup
from tests.graph.models import Running, blocks
from tests.graph.plans import Job, gpt2, llama, resnet
from tests.helpers import assert_identical


def all_but(*kinds):
    return set(Setup._fields) - set(kinds)


def kinds_of(plan):
    return [change.kind for change in plan.changes]


def clipping_bge_adam(params):
    return BGEAdam(params, max_grad_norm=1.0)


@pytest.mark.parametrize(
    ("job", "kinds"),
    [
        ((llama, 1), ["fused"]),
        ((llama, 1), ["step_in_backward", "state_bits", "checkpointing"]),
        ((gpt2, 4), ["chunked_loss"]),
        ((gpt2, 4, clipping_bge_adam), ["state_bits", "autocast", "accumulation"]),
        ((llama, 1, clipping_bge_adam), ["step_in_backward"]),
        ((resnet, 16), ["checkpointing"]),
        ((resnet, 16), ["accumulation"]),
    ],
)
def test_the_measured_peak_is_within_5_percent_of_the_floor(job, kinds):
    torch.set_num_threads(1)
    job = Job(*job)
    plan = job.plan(1, exclude=all_but(*kinds))
    assert (kinds_of(plan), plan.ok, plan.floor) == (kinds, False, plan.planned_peak)
    assert all(change.saving > 0 for change in plan.changes)
    assert len(kinds) > 1 or plan.changes[0].saving == plan.peak - plan.planned_peak
    assert job.measured_peak(plan) == pytest.approx(plan.planned_peak, rel=0.05)
    assert "No combination of changes makes it fit. The lowest peak is" in str(plan)


def test_the_code_of_a_plan_trains_as_the_plain_step_does():
    job = Job(llama, 3, lambda params: torch.optim.SGD(params, lr=1.0))
    job.model.double()
    job.batch[1][0, 4:] = job.batch[1][1] = -100  # Padding leaves the rows unequal weights.
    plain, weights = copy.deepcopy(job.model), copy.deepcopy(job.model.state_dict())
    codes = [
        job.plan(1, exclude=all_but(x)) for x in ("chunked_loss", "accumulation", "checkpointing")
    ]
    assert_identical(job.model.state_dict(), weights)
    assert job.model.config.use_cache
    assert "forward" not in vars(job.model.model.layers[0])
    job.loss_of(plain(job.batch[0]), job.batch[1]).backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    for plan in codes:
        job.model.load_state_dict(weights)
        job.follow(plan)["train_step"](*job.batch)
        torch.testing.assert_close(job.model.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["chunked_loss", "accumulation"])
def test_the_code_takes_the_labels_that_a_causal_language_model_was_planned_with(kind):
    model, tokens = llama(1), torch.randint(500, (3, 64))
    labels = tokens.clone()
    labels[0, 2:] = labels[1, :60] = -100
    plan = plan_memory(model, tokens, {"labels": labels}, budget=1, exclude=all_but(kind))
    assert [change.kind for change in plan.changes] == [kind]
    assert ("Define compute_loss" in str(plan)) == (kind == "accumulation")
    expected = torch.autograd.grad(model(tokens, labels=labels).loss, list(model.parameters()))
    names = {"model": model, "compute_loss": lambda x, y: model(x, labels=y).loss}
    exec(plan.code, names)
    names["train_step"](tokens, labels)
    torch.testing.assert_close(tuple(x.grad for x in model.parameters()), expected)


def test_a_plan_warns_of_a_new_optimizer_and_of_a_tight_fit():
    plan, peak_at = mlp_job(2)
    assert "scheduler after this" in plan(peak_at(2) - 1).code
    assert "This leaves only 0 B" in plan(peak_at(2)).notes[-1]
    assert "leaves only" not in str(plan(2 * peak_at(2)))


def mlp_job(batch_size, **options):
    model = blocks(6, 64)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def peak_at(size):
        graph = capture_graph(model, torch.ones(size, 64), optimizer=optimizer, fake=True)
        return analyze_graph(graph).memory.peak

    def plan(budget, **more):
        x = torch.ones(batch_size, 64)
        return plan_memory(model, x, budget=budget, optimizer=optimizer, **options | more)

    return plan, peak_at


@pytest.mark.parametrize("budget", [4_000_000, 30_000_000])
def test_the_largest_batch_fits_and_the_next_does_not(budget):
    make_plan, peak_at = mlp_job(512)
    plan = make_plan(budget)
    assert (plan.peak, plan.fits) == (peak_at(512), peak_at(512) <= budget)
    assert peak_at(plan.largest_batch) <= budget < peak_at(plan.largest_batch + 1)
    assert plan.ok
    assert bool(plan.changes) == bool(plan.code) == (not plan.fits)


def test_tighter_budgets_take_costlier_changes_and_no_more_than_they_need():
    make_plan, peak_at = mlp_job(512, exclude=["autocast"])
    peak = peak_at(512)
    assert [(x.kind, x.value) for x in make_plan(peak - 1).changes] == [("state_bits", 16)]
    for options, kind in (
        ({}, "accumulation"),
        ({"exclude": ["autocast", "accumulation"]}, "checkpointing"),
    ):
        plan = make_plan(0.7 * peak, **options)
        assert kinds_of(plan) == [kind]
        assert 1 < plan.changes[0].value < {"accumulation": 512, "checkpointing": 6}[kind]
    for share in 0.5, 0.25, 0.1:
        plan = make_plan(share * peak)
        assert plan.planned_peak <= plan.budget
        assert all(plan.planned_peak + x.saving > plan.budget for x in plan.changes)
    assert "sharding" in kinds_of(plan)
    assert not make_plan(0.1 * peak, max_ranks=1).ok
    assert json.loads(plan.to_json())["changes"][-1]["modules"] == list("012345")


def test_a_model_that_needs_values_is_run_for_real():
    model = Running(lambda m, x: (x @ m.weight).relu() if x.sum() > 0 else x)
    plan = plan_memory(model, torch.ones(100, 8), budget="8kB", exclude="autocast")
    assert (kinds_of(plan), plan.ok) == (["accumulation"], True)
    assert "No optimizer was given" in plan.notes[0]
    with pytest.raises(ValueError, match="needs the values of a tensor"):
        plan_memory(model, torch.ones(100, 8), budget="8kB", fake=True)


def test_a_fixed_batch_size_and_a_change_that_fails_are_noted():
    def forward(model, x):
        assert not torch.is_autocast_enabled("cpu"), "no autocast here"
        return x.view(100, 8) @ model.weight

    plan = plan_memory(Running(forward), torch.ones(100, 8), budget=1, max_ranks=1)
    assert (plan.largest_batch, plan.changes, plan.floor) == (None, (), plan.peak)
    failure = "does not use autocast, because with that change the step failed"
    for text in "considers no other batch size", failure, "pass loss=":
        assert any(text in note for note in plan.notes)


def test_a_batch_in_another_dimension_and_an_optimizer_that_bge_adam_cannot_replace():
    model, x = nn.LSTM(8, 16), torch.ones(20, 6, 8)
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=0.1, fused=True)
    plan = plan_memory(
        model, x, budget=1, optimizer=optimizer, batch_dim=1, exclude=["autocast", "sharding"]
    )
    assert (plan.batch_size, kinds_of(plan)) == (6, ["accumulation"])


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (
            24 * 10**9,
            ["24GB", "24 gb", "24g", " 24 G\n", "24e9", "24,000 MB", "24_000_000_000", 24e9],
        ),
        (
            24 * 10**9,
            ["24 gigabytes", "24\u00a0GB", "0.024TB", "24,000,000,000 bytes", np.int64(24e9)],
        ),
        (24 * 2**30, ["24GiB", "24 gib", "24Gi", "24576MiB", "25769803776"]),
        (1_500_000_000, ["1.5GB", "1,5 GB", "1500M"]),
        (24, [24, "24B"]),
    ],
)
def test_budgets_as_people_type_them(size, spellings):
    assert list(map(read_budget, spellings)) == [size] * len(spellings)


@pytest.mark.parametrize(
    "budget", ["", "GB", "-1GB", "24 GX", "1.2.3GB", "24", 0, 0.5, True, None, float("nan")]
)
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="budget"):
        plan_memory(nn.Linear(2, 2), torch.ones(1, 2), budget=budget)
