"""capturable=True."""

import math

import pytest
import torch

from gradkeel import BGEAdam, GradkeelWarning, NonFiniteGradientError
from tests.gpu.helpers import GPU, SHAPES, make_params, poison, set_grads, snapshot, train
from tests.helpers import assert_identical, params_of


def capture(optimizer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return graph


def warmed_up(*shapes, **settings):
    params = make_params(*shapes)
    named = [(f"p{index}", param) for index, param in enumerate(params)]
    optimizer = BGEAdam(named, **{"capturable": True} | settings)
    train(optimizer, [0])
    return optimizer, params


@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0}, {"single_pass": True, "state_bits": 8}], ids=str
)
def test_replays_are_steps(backend, options):
    lr = torch.full((), 0.1, device=GPU)
    settings = {"lr": lr, "backend": backend, **options}
    (graphed, params), (eager, _) = warmed_up(*SHAPES, **settings), warmed_up(*SHAPES, **settings)
    graph = capture(graphed)
    for seed in range(1, 4):
        lr.mul_(0.5)
        set_grads(params, seed)
        graph.replay()
        train(eager, [seed])
    assert graphed.grad_norm == eager.grad_norm
    graph.replay()
    eager.step()
    for optimizer in (graphed, eager):
        train(optimizer, [4])
    assert_identical(snapshot(graphed), snapshot(eager))
    assert graphed.grad_norm == eager.grad_norm
    assert graphed.performance_stats() == eager.performance_stats()


def test_a_graph_keeps_a_table_of_several_launches():
    (graphed, _), (eager, _) = (warmed_up(*[40] * 300, backend="native") for _ in range(2))
    capture(graphed).replay()
    eager.step()
    assert_identical(snapshot(graphed), snapshot(eager))


def test_skips_in_replays_are_counted_and_named(backend):
    optimizer, params = warmed_up(50, 9000, backend=backend)
    graph = capture(optimizer)
    for seed in range(1, 6):
        set_grads(params, seed)
        if seed in (2, 3):
            poison(params[1])
        graph.replay()
    with pytest.warns(GradkeelWarning, match="of parameter 'p1' and skipped"):
        stats = optimizer.performance_stats()
    assert (stats.steps, stats.skips) == (6, 2)
    assert [state["step"] for state in snapshot(optimizer)] == [6, 4]
    assert math.isfinite(optimizer.grad_norm)


def test_the_skip_budget_counts_replays():
    optimizer, params = warmed_up(50, max_consecutive_skips=3)
    graph = capture(optimizer)
    poison(params[0])
    for _ in range(3):
        graph.replay()
    with pytest.raises(NonFiniteGradientError, match="3 skips in a row"):
        optimizer.performance_stats()
    graph.replay()
    with pytest.raises(NonFiniteGradientError, match="4 skips in a row"):
        train(optimizer, [1, 2])


def test_replacing_the_state_under_a_graph_warns():
    optimizer, _ = warmed_up(50)
    capture(optimizer)
    with pytest.warns(GradkeelWarning, match="capture again"):
        optimizer.load_state_dict(optimizer.state_dict())
    with pytest.warns(GradkeelWarning, match="capture again"):
        optimizer.reset_state()


def test_two_graphs_over_different_parameters():
    optimizer, params = warmed_up(50, 60)
    both = capture(optimizer)
    first_grad, params[0].grad = params[0].grad, None
    second_alone = capture(optimizer)
    first_grad.fill_(math.inf)
    both.replay()
    second_alone.replay()
    with pytest.warns(GradkeelWarning, match="of parameter 'p0' and skipped"):
        assert optimizer.performance_stats().skips == 1


def _add_cold_group(optimizer):
    optimizer.add_param_group({"params": [("late", *make_params(5))]})
    set_grads(params_of(optimizer), 0)


def _add_host_group(optimizer):
    optimizer.add_param_group({"params": [("host", torch.zeros(3))]})
    train(optimizer, [1])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("settings", "change", "remedy"),
    [
        ({"capturable": False}, None, "capturable=True"),
        ({"nonfinite": "raise"}, None, "skip_step"),
        ({"lr": torch.tensor(0.1)}, None, "Move it to cuda:0"),
        ({}, _add_cold_group, "'late'.*warm-up"),
        ({}, _add_host_group, "'host' is not a plain tensor on cuda:0"),
    ],
)
def test_what_a_replay_could_not_do_is_refused(settings, change, remedy):
    optimizer, _ = warmed_up(50, **settings)
    if change:
        change(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"cannot capture.*{remedy}"):
        capture(optimizer)
    assert_identical(snapshot(optimizer), before)
