"""Counts against published figures, and against torch's counter on the unfused computation."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from gradkeel import analyze_graph, capture_graph
from gradkeel.graph import register_formula
from gradkeel.graph._costs.matmul_flops import product_formula
from tests.graph.models import REFERENCE, gram


def flops_of(model, *args, **options):
    return analyze_graph(capture_graph(model, args, **options)).flops


def unfused(model, *args, backward=False):
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        output = model(*args)
        if backward:
            (output if isinstance(output, torch.Tensor) else output[0]).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_models(name):
    make_model, make_input, (parameters, forward, both) = REFERENCE[name]
    with torch.device("cpu" if parameters < 10**7 else "meta"):
        model = make_model().eval()
    analysis = analyze_graph(capture_graph(model, make_input(), backward=True))
    assert (analysis.parameters, analysis.flops.matmul) == (parameters, both)
    assert analysis.flops.uncounted == {}
    assert both < analysis.flops.total < 1.01 * both
    assert sum(x.matmul_flops for x in analysis._graph if x.phase == "forward") == forward


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("name", "fused"),
    [("LSTM", "mkldnn_rnn_layer"), ("TransformerEncoder", "transformer_encoder_layer_fwd")],
)
def test_fast_paths_are_taken_and_counted(name, fused, mode, fake):
    if fake and name == "TransformerEncoder" and torch.__version__ < "2.11":
        pytest.xfail("torch 2.10 cannot run the fast path on fake tensors")
    make_model, make_input, (_, forward, _) = REFERENCE[name]
    model = make_model().eval()
    with mode():
        graph = capture_graph(model, make_input(), fake=fake)
    assert fused in {node.op for node in graph}
    assert analyze_graph(graph).flops.matmul == forward


def randn(*shape, grad=False):
    return torch.randn(shape, requires_grad=grad)


def attending(grads, **options):
    sizes = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)
    inputs = [randn(*size, grad=bool(grad)) for size, grad in zip(sizes, grads, strict=True)]
    return lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, **options), *inputs


FUSED = {
    "attention": lambda: attending((1, 1, 1), is_causal=True),
    "attention to frozen keys": lambda: attending((1, 0, 0)),
    "attention with learned values only": lambda: attending((0, 0, 1)),
    "LSTM in both directions": lambda: (nn.LSTM(3, 5, 2, bidirectional=True), randn(4, 2, 3)),
    "LSTM with learned states": lambda: (
        nn.LSTM(3, 5, bias=False),
        randn(4, 2, 3, grad=True),
        (randn(1, 2, 5, grad=True), randn(1, 2, 5)),
    ),
    "frozen LSTM": lambda: (nn.LSTM(3, 5).requires_grad_(False), randn(4, 2, 3, grad=True)),
    "GRU": lambda: (nn.GRU(3, 5, 2), randn(4, 2, 3)),
    "decoder": lambda: (
        nn.TransformerDecoderLayer(8, 2, 16).eval(),
        randn(3, 2, 8),
        randn(5, 2, 8),
    ),
    "convolution": lambda: (nn.Conv3d(2, 3, 2, 2, dilation=2), randn(2, 2, 6, 6, 6, grad=True)),
    "transposed": lambda: (nn.ConvTranspose1d(4, 6, 3, 2), randn(2, 4, 5, grad=True)),
    "einsum": lambda: (
        lambda x, y: torch.einsum("bij,jk", x, y),
        randn(2, 3, 4, grad=True),
        randn(4, 5),
    ),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_operator_counts_as_its_parts(name, backward):
    case = FUSED[name]()
    with contextlib.nullcontext() if backward else torch.inference_mode():
        flops = flops_of(*case, backward=backward)
    assert (flops.matmul, flops.uncounted) == (unfused(*case, backward=backward), {})


def test_fused_multi_head_attention_and_padded_sequences():
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), randn(2, 5, 8)
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
    ).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        fused = flops_of(attention, x, x, x)
        padded = flops_of(encoder, x, None, padding)
    assert fused.top[0].op == "native_multi_head_attention"
    assert fused.matmul == unfused(attention, x, x, x)
    assert padded.matmul == unfused(encoder, x[:1]) + unfused(encoder, x[1:, :3])


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_grouped_convolutions_count_each_multiplication(layer):
    convolution, x = layer(8, 16, 3, 2, groups=4, bias=False), torch.ones(2, 8, 9, 9)
    nn.init.ones_(convolution.weight)
    products = int(convolution(x).sum().item())
    assert flops_of(convolution, x, backward=True).matmul == 2 * 2 * products
    assert flops_of(convolution, x.requires_grad_(), backward=True).matmul == 3 * 2 * products


@pytest.mark.parametrize(
    ("function", "shapes", "matmul", "others"),
    [
        (torch.mv, [(3, 4), (4,)], 24, 0),
        (torch.dot, [(4,), (4,)], 8, 0),
        (torch.addmv, [(3,), (3, 4), (4,)], 24, 3),
        (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 240, 15),
        (torch.addr, [(3, 4), (3,), (4,)], 24, 0),
        (F.bilinear, [(2, 3), (2, 4), (5, 3, 4)], 2 * 2 * 5 * 3 * 4 + 2 * 2 * 5 * 4, 0),
        (lambda x: torch.eye(3).to_sparse() @ x, [(3, 4)], 24, 0),
        (lambda x: (x * x + 1).relu(), [(3, 4)], 0, 36),
        (lambda x: x.T.contiguous().flip(0), [(3, 4)], 0, 0),
        (lambda x: x.softmax(1).sum(), [(3, 4)], 0, 72),
        (lambda x: F.layer_norm(x, (4,)), [(3, 4)], 0, 60),
        (lambda x: F.max_pool2d(x, 2), [(1, 4, 4)], 0, 16),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [(1, 1, 2, 2)], 0, 128),
        (torch.fft.rfft, [(3, 8)], 0, 180),
        (torch.sort, [(3, 8)], 0, 72),
        (torch.cdist, [(3, 4), (5, 4)], 0, 180),
    ],
)
def test_documented_formulas(function, shapes, matmul, others):
    flops = flops_of(function, *(randn(*shape) for shape in shapes))
    assert (flops.matmul, flops.total, flops.uncounted) == (matmul, matmul + others, {})


@pytest.mark.parametrize("needs_input_grad", [False, True])
def test_the_formulas_for_cudnn_agree_with_the_cpus(needs_input_grad):
    lstm, x = nn.LSTM(3, 5, 2, bidirectional=True), randn(4, 2, 3, grad=needs_input_grad)
    args = {
        "input": x,
        "weight": list(lstm.parameters()),
        "weight_stride0": 4,
        "hx": randn(4, 2, 5),
    }
    args |= {"bidirectional": True, "output_mask": [needs_input_grad, False, False, True]}
    counts = [product_formula(op)(args, None)[0] for op in ("cudnn_rnn", "cudnn_rnn_backward")]
    assert sum(counts) == unfused(lstm, x, backward=True)


@pytest.mark.parametrize("name", [gram, "gradkeel_test::gram", torch.ops.gradkeel_test.gram])
def test_an_unknown_operator_is_listed_until_it_has_a_formula(name):
    x = randn(3, 4)
    flops = flops_of(gram, x, 2)
    assert (flops.total, flops.matmul, flops.uncounted) == (None, None, {"gram": 1})
    register_formula(name, lambda x, times: 2 * len(x) * x.numel() * times, type="matmul")
    try:
        flops = flops_of(lambda x: gram(x, 2) + 1, x)
        assert (flops.matmul, flops.total, flops.uncounted) == (144, 153, {})
        register_formula(name, lambda *_: None)
        with pytest.raises(ValueError, match="formula for gradkeel_test::gram must return"):
            flops_of(gram, x, 2)
    finally:
        register_formula(name, None)


def test_a_formula_registered_with_torch_is_used():
    double = torch.library.custom_op(
        "gradkeel_test::double", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    register_flop_formula(torch.ops.gradkeel_test.double)(lambda shape, out_shape: 7 * shape[0])
    assert flops_of(double, randn(3)).matmul == 21


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("aten::mmm", len), "no operator"),
        ((torch.mm, len), "no operator"),
        (("mm", 5), "function"),
    ],
)
def test_a_bad_formula_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_formula(*arguments)
