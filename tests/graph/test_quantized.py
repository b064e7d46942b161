"""Quantized models, against the float models that they were made from."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from gradkeel import Graph, analyze_graph, capture_graph
from tests.helpers import scripted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")


def analyzed(model, x):
    with torch.no_grad():
        graph = capture_graph(model, x)
    assert Graph.from_json(graph.to_json()) == graph
    analysis = analyze_graph(graph)
    assert "lower_precision" not in [finding.kind for finding in analysis.opportunities]
    return analysis


def sizes(model):
    weights = sum(x.numel() for x in model.parameters() if x.dim() > 1)
    return weights, sum(x.numel() for x in model.parameters() if x.dim() == 1)


@pytest.mark.parametrize(("dtype", "width"), [(torch.qint8, 1), (torch.float16, 2)])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4, False)), (6, 8)),
        (lambda: nn.LSTM(8, 16, 2, bidirectional=True), (3, 2, 8)),
        (lambda: nn.GRU(8, 16), (3, 2, 8)),
        (lambda: nn.LSTMCell(8, 16), (6, 8)),
    ],
)
def test_dynamic_quantization(make, shape, dtype, width):
    model, x = nn.Sequential(make()), torch.randn(shape)
    weights, biases = sizes(model)
    analysis = analyzed(quantization.quantize_dynamic(model, dtype=dtype), x)
    assert analysis.parameters == weights + biases
    assert analysis.memory.by_kind["parameter"] == width * weights + 4 * biases
    assert analysis.flops.matmul == 2 * 6 * weights


@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "ConvTranspose2d", "Linear"])
def test_static_quantization(name):
    arguments = (4, 6) if name == "Linear" else (4, 6, 3)
    x = torch.randn((2, 4, 4) if name == "Conv1d" else (2, 4, 4, 4))
    plain = getattr(nn, name)(*arguments)
    with FlopCounterMode(display=False) as counter:
        plain(x)
    model = nn.Sequential(
        quantized.Quantize(0.1, 0, torch.quint8), getattr(quantized, name)(*arguments)
    )
    analysis, (weights, biases) = analyzed(model, x), sizes(plain)
    assert analysis.parameters == weights + biases
    assert analysis.memory.by_kind["parameter"] == weights + 4 * biases
    assert analysis.flops.matmul == counter.get_total_flops()


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (quantization.float_qparams_weight_only_qconfig, 800),
        (quantization.float_qparams_weight_only_qconfig_4bit, 400),
    ],
)
def test_an_embedding(config, size):
    model = quantization.quantize_dynamic(
        nn.Sequential(nn.Embedding(100, 8)), {nn.Embedding: config}
    )
    # Torch forgets the 4-bit type here, and would read past the table with its 8-bit kernel.
    model[0].dtype = config.weight().dtype
    analysis = analyzed(model, torch.tensor([1, 2]))
    assert (analysis.parameters, analysis.memory.by_kind["parameter"]) == (800, size)


def test_a_layer_that_is_scripted_or_used_twice_counts_once():
    layer = quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))[0]
    model = nn.Sequential(layer, layer)
    assert analyzed(model, torch.ones(1, 8)).parameters == 72
    assert analyzed(scripted(model), torch.ones(1, 8)).parameters == 72


def test_a_product_with_int8_weights_is_not_called_float32():
    weight, scales = torch.ones(32, 32, dtype=torch.int8), torch.ones(32)
    analysis = analyzed(lambda x: torch._weight_int8pack_mm(x, weight, scales), torch.ones(2, 32))
    assert analysis.flops.matmul == 2 * 2 * 32 * 32


class Int8(torch.Tensor):
    """Looks like float32 and stores int8, as the weights of quantization libraries do."""

    def __new__(cls, codes):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride())
        tensor.codes = codes
        return tensor

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func.is_view:
            return cls(func(args[0].codes, *args[1:]))
        return func(*tree_map_only(cls, lambda x: x.codes.float(), args), **kwargs or {})


def test_a_subclass_takes_the_memory_of_what_it_wraps():
    model, x = nn.Linear(8, 16, bias=False), torch.ones(2, 8)
    model.weight = nn.Parameter(Int8(torch.ones(16, 8, dtype=torch.int8)), requires_grad=False)
    analysis = analyze_graph(capture_graph(model, x))
    assert (analysis.parameters, analysis.memory.resident) == (128, 128 + x.nbytes)
