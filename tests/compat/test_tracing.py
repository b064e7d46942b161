"""What the tracing assumes of torch's internals. A failure here says which has changed."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradkeel._compat.call_sites import Locator
from gradkeel._compat.dispatch import intercepting
from gradkeel._compat.modules import named_tensors
from gradkeel._compat.storages import StorageNotes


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
