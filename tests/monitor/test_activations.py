"""The outputs and attention logits of blocks."""

import copy
import io
import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gradkeel import BGEAdam, GradientMonitor
from tests.helpers import assert_identical
from tests.monitor.helpers import of_kind


class Attention(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.inner = how, nn.MultiheadAttention(8, 2, batch_first=True)

    def heads(self, x):
        parts = functional.linear(x, self.inner.in_proj_weight, self.inner.in_proj_bias).chunk(
            3, -1
        )
        return [part.unflatten(-1, (2, 4)).transpose(1, 2) for part in parts]

    def logits(self, x):
        query, key, _ = self.heads(x)
        return query @ key.mT / 2 + nn.Transformer.generate_square_subsequent_mask(x.size(1))

    def forward(self, x):
        if self.how == "module":
            mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
            return x + self.inner(x, x, x, attn_mask=mask, need_weights=False)[0]
        if self.how == "fused":
            mixed = functional.scaled_dot_product_attention(*self.heads(x), is_causal=True)
        else:
            mixed = self.logits(x).softmax(-1) @ self.heads(x)[2]
        return x + self.inner.out_proj(mixed.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, how="fused", reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.reentrant = nn.Linear(8, 8), reentrant
        self.blocks = nn.ModuleList(Attention(how) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).float().tanh().square().mean().backward()
    optimizer.step()


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("how", "reentrant"),
    [("fused", None), ("by hand", None), ("module", None), ("fused", True), ("fused", False)],
)
def test_the_statistics_are_right_and_training_keeps_its_bits(how, reentrant):
    model, twin, x = Model(how, reentrant), Model(how, reentrant), 3 * torch.randn(4, 5, 8)
    expected, hidden = {}, twin.stem(x)
    for index, block in enumerate(twin.blocks):
        expected[f"attention_logit/blocks.{index}"] = block.logits(hidden).max().item()
        hidden = block(hidden)
        expected[f"activation_rms/blocks.{index}"] = hidden.square().mean().sqrt().item()
        expected[f"activation_max/blocks.{index}"] = hidden.abs().max().item()
    optimizer = BGEAdam(model.parameters())
    with GradientMonitor(model, optimizer, activations=True) as monitor:
        step(model, optimizer, x)
    step(twin, BGEAdam(twin.parameters()), x)
    scalars = monitor.results().scalars
    assert {name: scalars[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert "attention_logit/stem" not in scalars
    assert_identical(model.state_dict(), twin.state_dict())
    assert not has_hooks(model)


def test_no_hook_touches_a_module_by_default():
    optimizer = BGEAdam((model := Model()).parameters())
    with GradientMonitor(model, optimizer):
        step(model, optimizer, torch.randn(4, 5, 8))
        assert not has_hooks(model)


def test_a_transformers_model_gives_the_same_logits_fused_and_by_hand():
    found = []
    for attention in "sdpa", "eager":
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=20, **sizes, **heads, attn_implementation=attention
        )
        model, tokens = transformers.LlamaForCausalLM(config), torch.randint(20, (2, 9))
        with GradientMonitor(model, activations=True) as monitor:
            model(tokens, labels=tokens).loss.backward()
            monitor.update()
        found.append([monitor.results().scalars[f"attention_logit/model.layers.{x}"] for x in "01"])
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def grown(pick, factor, steps):
    model = Model()
    monitor = GradientMonitor(model, optimizer := BGEAdam(model.parameters()), activations=True)
    for index, x in enumerate(torch.randn(steps, 4, 5, 8)):
        if index >= 60:
            pick(model.blocks[1].inner).mul_(factor)
        step(model, optimizer, x)
    return monitor


def test_growing_logits_are_named_in_their_block_with_their_start():
    monitor = grown(lambda inner: inner.in_proj_weight.data[:16], 1.05, 160)
    (alert,) = of_kind(monitor, "activation")
    assert (alert.layer, alert.severity) == ("blocks.1", "warning")
    assert alert.value > alert.threshold >= 150
    assert 60 <= alert.since < alert.step
    assert monitor.results().conditions == {"blocks.1": ("activation",)}
    assert monitor.results().health != "healthy"
    assert any("attention logits in blocks.1 grew from" in x for x in monitor.results().stories)


def test_the_first_block_to_grow_is_blamed_and_not_those_after_it():
    alerts = of_kind(grown(lambda inner: inner.out_proj.weight.data, 1.1, 160), "activation")
    assert [alert.layer for alert in alerts if "RMS" in alert.message] == ["blocks.1"]


@pytest.mark.parametrize(("kind", "count"), [(torch.float16, 1), (torch.bfloat16, 0)], ids=str)
def test_the_limit_is_that_of_the_outputs_type(kind, count):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(kind)
    nn.init.constant_(model[1].bias, 30_000)
    monitor = GradientMonitor(model, optimizer := BGEAdam(model.parameters()), activations=True)
    step(model, optimizer, torch.randn(4, 8, dtype=kind))
    assert [(x.layer, x.severity, x.threshold) for x in monitor.alerts] == count * [
        ("1", "critical", 65504)
    ]


def test_a_compiled_model_is_one_graph_and_gives_its_outputs():
    model, x, graphs = Model(), torch.randn(4, 5, 8), []
    monitor = GradientMonitor(model, optimizer := BGEAdam(model.parameters(), 0), activations=True)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(12):
        step(compiled, optimizer, x)
    assert len(graphs) == 1
    rms = monitor.results().scalars["activation_rms/blocks.2"]
    assert rms == pytest.approx(model(x).square().mean().sqrt().item())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_holds_none_of_the_measurements(strict):
    model, x = Model(), torch.randn(4, 5, 8)

    def operations():
        graph = torch.export.export(model, (x,), strict=strict).graph
        return [node.target for node in graph.nodes if node.op == "call_function"]

    unmonitored = operations()
    with GradientMonitor(model, activations=True):
        assert operations() == unmonitored


def test_evaluation_and_copies_of_the_model_are_not_watched():
    model, x = Model(), torch.randn(4, 5, 8)
    monitor = GradientMonitor(model, optimizer := BGEAdam(model.parameters()), activations=True)
    torch.save(model, file := io.BytesIO())
    assert b"gradkeel" not in file.getvalue()
    assert not has_hooks(copy.deepcopy(model))
    with torch.no_grad():
        model.eval()(x * math.nan)
    step(model.train(), optimizer, x)
    assert math.isfinite(monitor.results().scalars["activation_rms/stem"])


def test_an_error_in_a_block_leaves_no_mode_behind():
    model = Model()
    with GradientMonitor(model, activations=True):
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(4, 5, 7))
        assert not torch.overrides.has_torch_function((torch.ones(1),))
