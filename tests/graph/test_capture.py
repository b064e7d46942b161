import copy
import itertools

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from gradkeel import analyze_graph, capture_graph
from gradkeel.graph import measure_growth
from tests.graph.models import Running, blocks, gram, small_gpt2, tokens
from tests.helpers import assert_identical
from tests.losses.helpers import marked_line
from tests.tracing.restless import Restless, everything


def named(graph, op):
    return [node for node in graph if node.op == op]


def test_a_node_knows_where_it_comes_from_in_both_passes():
    def forward(model, x):
        return model.inner(x).tanh()  # here

    model = Running(forward, inner=nn.Sequential(nn.Linear(8, 3)))
    graph = capture_graph(
        model, torch.ones(5, 8), backward=True, loss=lambda y: F.mse_loss(y, y * 2)
    )
    (product,), (tanh,), (weight_grad,) = (named(graph, op) for op in ("addmm", "tanh", "mm"))
    assert (product.type, product.module, product.phase) == ("matmul", "inner.0", "forward")
    assert (product.input_shapes, product.shape) == (((3,), (5, 8), (8, 3)), (5, 3))
    assert (product.dtype, product.bytes, product.parameters) == ("float32", 60, 27)
    assert (product.traffic, product.time) == (4 * (3 + 40 + 24 + 15), None)
    assert (tanh.type, tanh.module, tanh.dependencies) == ("activation", "", (product.id,))
    assert (tanh.depth, graph.nodes[tanh.position]) == (product.depth + 1, tanh)
    assert (weight_grad.module, weight_grad.phase) == ("inner.0", "backward")
    assert {(x.file, x.line) for x in (product, tanh, weight_grad)} == {
        (__file__, marked_line(forward))
    }
    assert (named(graph, "mse_loss")[0].type, named(graph, "mse_loss")[0].module) == ("loss", None)
    gradients = {value.name for value in graph.values if value.kind == "gradient"}
    assert gradients == {"inner.0.weight.grad", "inner.0.bias.grad"}


def test_each_type_is_recognized():
    def forward(x):
        x = F.max_pool1d(F.conv1d(F.embedding(x, torch.ones(2, 4)), torch.ones(4, 4, 1)), 2)
        x = F.layer_norm(x, (2,)).relu()[None]
        return gram(F.scaled_dot_product_attention(x, x, x)[0, 0] + (x @ x.mT).sum().item(), 1)

    types = analyze_graph(capture_graph(forward, tokens(4))).statistics.by_type
    assert set(types) == {
        *("arithmetic", "matmul", "activation", "normalization", "convolution", "pooling"),
        *("shape", "reduction", "attention", "embedding", "control_flow", "custom"),
    }


def test_a_write_through_one_view_reaches_the_others():
    def forward(x):
        whole = x.exp()
        left = whole[:2]
        whole[1:].mul_(3)
        return left.sum()

    graph = capture_graph(forward, torch.ones(4))
    assert [graph[x].op for x in graph.nodes[-1].dependencies] == ["slice", "mul"]
    assert [value.bytes for value in graph.values] == [16, 16, 4]


@pytest.mark.parametrize(("sign", "taken"), [(1, "sin"), (-1, "cos")])
def test_control_flow_follows_the_data(sign, taken):
    for forward in (
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
        lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)),
    ):
        graph = capture_graph(forward, torch.full((3,), float(sign)))
        assert [node.type for node in graph][-2] == "control_flow"
        assert graph.nodes[-1].op == taken


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_in_the_backward_pass(reentrant):
    layers, x = blocks(4), torch.ones(512, 32, requires_grad=True)

    def forward(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    graph = capture_graph(Running(forward, layers=layers), x, backward=True)
    assert [node.phase for node in named(graph, "gelu")] == ["forward"] * 4 + ["backward"] * 4
    assert named(graph, "gelu_backward")[0].module == "layers.3.1"
    assert analyze_graph(graph).memory.saved == 3 * x.nbytes


@pytest.mark.parametrize("options", [{}, {"backward": True}, {"backward": True, "profile": True}])
def test_capture_leaves_everything_as_it_was(options):
    model, x, steps = Restless(), torch.randn(6, 3, requires_grad=True), []
    model(x).sum().backward()
    model.norm.weight.register_post_accumulate_grad_hook(steps.append)
    derived = x.exp()
    before = everything(model, x)
    capture_graph(model, derived, **options)
    assert_identical(everything(model, x), before)
    assert (steps, "tolist" in vars(torch.Tensor)) == ([], False)
    derived.sum().backward()


def test_a_fake_capture_has_the_real_ones_nodes_and_memory():
    model, x = nn.Sequential(blocks(2), nn.BatchNorm1d(32), nn.Dropout()), torch.ones(64, 32)
    model[0][1][0].weight = model[0][0][0].weight
    before = copy.deepcopy(model.state_dict())
    real, fake = (capture_graph(model, x, backward=True, fake=fake) for fake in (False, True))
    assert [(x.op, x.shape, x.flops) for x in fake] == [(x.op, x.shape, x.flops) for x in real]
    assert analyze_graph(fake).memory.timeline == analyze_graph(real).memory.timeline
    assert analyze_graph(fake).parameters == sum(x.numel() for x in model.parameters())
    assert_identical(model.state_dict(), before)
    assert model[0][1][0].weight is model[0][0][0].weight


def allocator_peak(run):
    with profile(profile_memory=True) as profiler:
        run()
    events = profiler.profiler.kineto_results.events()
    sizes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in sizes))


def small_resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    return transformers.ResNetForImageClassification(config).eval()


def shared_layer():
    layer = nn.Linear(256, 256)
    return Running(lambda model, x: (model.layer(model.layer(model.layer(x))),), layer=layer)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("make_model", "x"),
    [
        (small_gpt2, tokens(128)),
        (small_resnet, torch.ones(1, 3, 224, 224)),
        (shared_layer, torch.ones(4, 256)),
    ],
)
def test_the_peak_is_the_allocators(make_model, x, backward):
    model = make_model()
    with torch.set_grad_enabled(backward):
        memory = analyze_graph(capture_graph(model, x, backward=backward, profile=True)).memory
        measured = allocator_peak(lambda: model(x)[0].sum().backward() if backward else model(x))
    resident = sum(x.nbytes for x in (*model.parameters(), *model.buffers(), x))
    assert memory.resident == resident
    assert memory.measured_peak == pytest.approx(resident + measured, rel=1e-3)
    # oneDNN's convolutions keep reordered copies that no tensor shows.
    if make_model is not small_resnet:
        assert memory.peak == pytest.approx(resident + measured, rel=0.01)
    assert memory.peak <= memory.measured_peak
    assert sum(memory.by_kind.values()) == sum(memory.by_type.values()) == memory.peak


@pytest.mark.parametrize("backward", [False, True])
def test_what_autograd_saves_is_what_its_hooks_see(backward):
    model, x, seen = blocks(3), torch.ones(64, 32), {}

    def pack(tensor):
        seen[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = model(x)
    for tensor in (x, output, *model.parameters()):
        seen.pop(tensor.data_ptr(), None)
    memory = analyze_graph(capture_graph(model, x, backward=backward)).memory
    assert memory.saved == memory.saved_by_module[""] == sum(seen.values())


def test_a_profile_times_every_node():
    graph = capture_graph(blocks(1, 256), torch.ones(256, 256), profile=True)
    assert all(node.time > 0 for node in graph)
    assert analyze_graph(graph).bottlenecks.measure == "time"


def test_a_kernel_that_torch_cannot_see_is_uncounted_and_connected():
    class Raw(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.empty(x.shape)

    analysis = analyze_graph(capture_graph(lambda x: Raw.apply(x.exp()).sum(), torch.ones(3)))
    assert analysis.flops.uncounted == {"Raw": 1}
    assert len(analysis.bottlenecks.critical_path) == 3


def test_a_method_a_compiled_model_and_keywords():
    model, x = small_gpt2(), tokens(4)
    graph = capture_graph(model.generate, x, {"max_new_tokens": 2, "min_new_tokens": 2})
    assert sum(node.module == "lm_head" and node.type == "matmul" for node in graph) == 2
    compiled = capture_graph(torch.compile(model), kwargs={"input_ids": x})
    assert [x.module for x in compiled] == [x.module for x in capture_graph(model, [x])]


def test_growth_is_fitted():
    inputs = {size: torch.ones(size, 8) for size in (64, 128, 512)}
    growth = measure_growth(lambda x: x @ x.T, inputs)
    assert (growth.flops.exponent, growth.memory.exponent) == pytest.approx((2, 2))
    assert (growth.flops(1000), growth.memory.error) == pytest.approx((16e6, 0), abs=1e-6)
    assert list(growth.time.points) == [64, 128, 512]
    assert measure_growth(torch.exp, inputs, fake=True).time is None
    with pytest.raises(ValueError, match="two or more"):
        measure_growth(torch.exp, {1: torch.ones(1)})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear, {}, "must be a module or a function"),
        (nn.ReLU(), {"kwargs": [1]}, "kwargs must be a dict"),
        (nn.ReLU(), {"backward": True}, "nothing that requires a gradient"),
        (lambda x: 1, {"backward": True}, "no tensor in the output"),
        (nn.Linear(2, 2), {"loss": lambda y: y}, r"one element; got shape \(2,\)"),
        (nn.Linear(2, 2), {"loss": torch.ones(())}, "loss must be a function"),
        (nn.Linear(2, 2), {"fake": True, "profile": True}, "needs real tensors"),
        (lambda x: x.sum().item(), {"fake": True}, "needs the values"),
        (lambda x: x[x > 0], {"fake": True}, "needs the values"),
    ],
)
def test_what_cannot_be_captured_is_refused(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        capture_graph(model, torch.ones(2), **options)


@pytest.mark.parametrize("options", [{}, {"fake": True}, {"profile": True}])
def test_lists_and_caches_are_left_as_they_were(options):
    model, x = Running(lambda m, x: m.seen.append(x @ m.weight) or x, seen=[]), torch.ones(2, 8)
    capture_graph(model, x, **options)
    assert model.seen == []

    cache, keys = transformers.DynamicCache(), torch.ones(1, 2, 3, 4)
    cache.update(keys, keys, 0)
    capture_graph(lambda x, cache: cache.update(x, x, 0), (keys, cache), **options)
    assert cache.get_seq_length() == 3


def test_a_function_is_credited_with_the_modules_that_it_names():
    first, second = nn.Linear(4, 4), nn.BatchNorm1d(4)
    graph = capture_graph(lambda x: second(first(x)), torch.randn(3, 4), fake=True)
    assert analyze_graph(graph).parameters == 28
    assert named(graph, "addmm")[0].module == "first"
    assert second.num_batches_tracked == 0


def test_the_callers_own_fake_tensors_will_do():
    with FakeTensorMode():
        graph = capture_graph(nn.Linear(4, 2), torch.ones(8, 4))
    assert analyze_graph(graph).flops.matmul == 128


def test_an_output_that_autograd_saves_counts_as_saved():
    assert (
        analyze_graph(capture_graph(nn.Tanh(), torch.ones(8).requires_grad_())).memory.saved == 32
    )


def test_a_sparse_tensor_costs_its_stored_elements():
    graph = capture_graph(lambda x: x * 2, torch.eye(100).to_sparse())
    assert analyze_graph(graph).flops.total == 100


def test_a_long_loop_is_drawn_once():
    def looping(x):
        for _ in range(200):
            x = x.tanh()
        return x

    assert "200 times" in capture_graph(looping, torch.ones(2)).to_dot()


def test_a_parameters_data_may_be_used():
    graph = capture_graph(Running(lambda m, x: x @ m.weight.data), torch.ones(1, 8))
    assert analyze_graph(graph).flops.matmul == 128
