"""What the graph analyzer and the auditor assume of torch's internals."""

import pytest
import torch
from torch import nn

from gradkeel._compat.op_db import IMPORT_TREE_LEAVES
from gradkeel._compat.packed_weights import packed_in, read_packed, stored_parts
from gradkeel._compat.profiling import registered_flop_formula


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layer", "shapes", "biases"),
    [(nn.Linear(4, 3), [(3, 4)], 3), (nn.LSTM(4, 3), [(12, 4), (12, 3)], 24)],
)
def test_packed_weights_are_recognized_and_read(layer, shapes, biases):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))
    (packed,) = packed_in([list(vars(module).values()) for module in model.modules()])
    contents = read_packed(packed)
    assert (contents.shapes, contents.biases, contents.dtype) == (shapes, biases, "qint8")


def test_a_subclass_lists_the_tensors_that_it_stores():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert (5,) in [part.shape for part in stored_parts(nested)]
    assert [part.shape for part in stored_parts(torch.ones(2))] == [(2,)]


def test_the_flop_counter_has_formulas_by_operator():
    formula = registered_flop_formula(torch.ops.aten.mm.default)
    assert formula(torch.ones(2, 3), torch.ones(3, 4), out_val=torch.ones(2, 4)) == 48
    assert registered_flop_formula(torch.ops.aten.relu.default) is None


def test_reproducers_can_list_nested_outputs():
    exec(IMPORT_TREE_LEAVES, names := {})
    assert names["tree_leaves"]({"a": (1, [2])}) == [1, 2]
