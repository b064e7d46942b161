"""What the tracing assumes of torch's internals. A failure here says which has changed."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradkeel._compat import autograd_graph, modules, storages
from gradkeel._compat.call_sites import Locator
from gradkeel._compat.dispatch import intercepting, operator_name, unobserved
from gradkeel._compat.distributions import without_validation
from gradkeel._compat.fake_tensors import NEEDS_VALUES, faking
from gradkeel._compat.modules import named_tensors
from gradkeel._compat.patches import (
    noticing_functions,
    noticing_host_reads,
    noticing_inner_backwards,
)
from gradkeel._compat.profiling import measure_peak
from gradkeel._compat.storages import StorageNotes
from tests.helpers import scripted


def traced(model, run):
    locator, seen = Locator(model, sys._getframe()), []

    def handle(call):
        seen.append((call, locator.locate(call), locator.module_inputs()))
        return call.run()

    with intercepting(handle):
        run()
    return seen


def test_the_stack_tells_the_module_the_line_and_the_pass():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh())), torch.ones(1, 2)
    line = sys._getframe().f_lineno + 1
    seen = traced(model, lambda: checkpoint(model, x, use_reentrant=False).sum().backward())
    of_tanh = [(call, site) for call, site, _ in seen if call.operator.name.startswith("tanh")]
    assert [(site.op, site.module, site.is_backward) for _, site in of_tanh] == [
        ("tanh", "1.0", False),
        ("tanh", "1.0", False),  # recomputed
        ("tanh", "1.0", True),
    ]
    assert {site.line for _, site in of_tanh} == {(__file__, line)}
    assert next(inputs for call, _, inputs in seen if call.operator.name == "addmm") == [x]


def test_schemas_tell_what_is_written():
    norm, x = nn.BatchNorm1d(2), torch.ones(3, 2)
    seen = traced(norm, lambda: (norm(x), norm.eval()(x), torch.neg(x, out=x)))
    written = [id(tensor) for call, _, _ in seen for tensor in call.written]
    assert written == list(
        map(id, (norm.num_batches_tracked, norm.running_mean, norm.running_var, x))
    )


def test_a_note_is_shared_by_views_and_goes_with_the_memory():
    notes, tensor = StorageNotes(), torch.ones(4)
    notes[tensor[1:]] = "note"
    assert (notes.get(tensor.view(2, 2)), notes.get(tensor.clone())) == ("note", None)
    del tensor
    assert not notes._notes


def test_wrappers_are_left_out_of_names():
    model = torch.compile(nn.Sequential(nn.DataParallel(nn.Linear(1, 1))), backend="eager")
    assert list(named_tensors(model)) == ["0.weight", "0.bias"]


def test_operators_have_one_name_in_every_form():
    forms = "mm", "aten::mm", torch.ops.aten.mm, torch.ops.aten.mm.default
    assert set(map(operator_name, forms)) == {"aten::mm"}


def test_an_unobserved_block_is_left_out_of_the_trace():
    def run():
        with unobserved():
            torch.ones(2)

    assert traced(nn.Module(), run) == []


def test_the_version_counter_can_be_read_and_set_back():
    weight = torch.ones(2, requires_grad=True)
    loss, version = weight.square().sum(), storages.version_of(weight)
    weight.detach().add_(0)
    assert storages.version_of(weight) == version + 1
    storages.set_version(weight, version)
    loss.backward()


def test_views_and_zero_tensors_are_recognized():
    tensor = torch.ones(2)
    assert (storages.is_view(tensor[1:]), storages.is_view(tensor)) == (True, False)
    assert storages.is_zero_tensor(torch._efficientzerotensor(2))
    assert not storages.is_zero_tensor(torch.zeros(2))


def test_the_graph_tells_its_leaves_and_what_its_nodes_do():
    weight = torch.ones(3, requires_grad=True)
    vector = weight.exp()
    assert autograd_graph.leaves_among(autograd_graph.nodes_behind(vector.grad_fn)) == [weight]
    assert autograd_graph.vector_picked_from(2 * vector[1]) is vector.grad_fn
    assert autograd_graph.saves_its_result(vector)
    assert autograd_graph.is_reentrant(checkpoint(torch.sin, weight, use_reentrant=True).grad_fn)


def test_a_tensors_hooks_are_found_and_can_be_switched_off():
    weight, calls = torch.ones(2, requires_grad=True), []
    weight.register_hook(lambda _: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    assert list(map(len, autograd_graph.hook_tables(weight))) == [1, 1]
    with autograd_graph.without_accumulation_hooks([weight]):
        weight.sum().backward()
    assert calls == ["gradient"]


def test_a_modules_tables_hold_its_tensors():
    norm = nn.BatchNorm1d(2)
    parameters, buffers, attributes = modules.tensor_tables(norm)
    assert (parameters["bias"] is norm.bias, "running_var" in buffers) == (True, True)
    assert set(modules.REGISTRIES) <= set(attributes)
    assert modules.has_lazy_tensors(nn.LazyLinear(2))
    assert not modules.has_lazy_tensors(norm)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_modules_attributes_can_be_read_and_set():
    model = scripted(nn.Linear(2, 2))
    modules.set_scripted_attribute(model, "training", False)
    assert (modules.scripted_attributes(model)["training"], model.training) == (False, False)


def test_fake_tensors_have_shapes_and_no_values():
    model, x = nn.Linear(2, 3), torch.ones(4, 2)
    with faking(model) as fake:
        output = model(fake(x))
        assert output.shape == (4, 3)
        with pytest.raises(NEEDS_VALUES):
            output.sum().item()
    assert type(model(x)) is torch.Tensor


def test_patches_see_what_calls_no_operator():
    weight, seen = torch.ones(2, requires_grad=True), []
    with noticing_host_reads(lambda name, _: seen.append(name)):
        weight.tolist()
    with noticing_functions(lambda function, *_: seen.append(function)):
        nn.Parameter(weight)
    with noticing_inner_backwards(lambda node, _: seen.append(node and node.name())):
        checkpoint(torch.sin, weight, use_reentrant=True).sum().backward()
    assert {"tolist", nn.Parameter, "CheckpointFunctionBackward"} <= set(seen)


def test_the_profiler_tells_the_peak_of_memory():
    assert measure_peak(lambda: torch.empty(1024)) == 4096


def test_a_distributions_checks_can_be_switched_off():
    dist, negative = torch.distributions.LogNormal(0.0, 1.0, validate_args=True), torch.tensor(-1.0)
    with without_validation(dist):
        assert dist.cdf(negative).isnan()
    with pytest.raises(ValueError, match="support"):
        dist.log_prob(negative)
