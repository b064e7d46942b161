"""Modules whose backward pass reads their parameters again."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from gradkeel import audit_function

QUICK = {"dtypes": (torch.float64, torch.float32), "shapes": ()}


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.body = run, nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        return self.run(self.body, x)


class Recomputes(torch.autograd.Function):
    """Writes its module's gradients itself, as a reversible layer does."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.detach().requires_grad_()).backward(grad)
        return None, x.grad


def audited(run):
    return audit_function(Block(run), torch.randn(3, 4), config=QUICK)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_wrong_only_without_its_random_state(reentrant):
    sound = audited(lambda body, x: checkpoint(body, x, use_reentrant=reentrant))
    assert (sound.status, sound.failures) == ("implemented", ())
    broken = audited(
        lambda body, x: checkpoint(body, x, use_reentrant=reentrant, preserve_rng_state=False)
    )
    assert broken.status == "wrong"
    with pytest.raises(AssertionError):
        broken.failures[0].reproduce()


@pytest.mark.parametrize(
    "run",
    [
        lambda body, x: checkpoint_sequential(body, 2, x, use_reentrant=False),
        lambda body, x: checkpoint(
            lambda y: checkpoint(body, y, use_reentrant=False), x, use_reentrant=False
        ),
        lambda body, x: Recomputes.apply(body[0], x),
    ],
)
def test_other_recomputations_are_sound(run):
    assert audited(run).status == "implemented"


def test_a_reproducer_passes_once_the_module_is_mended():
    options = {"use_reentrant": False, "preserve_rng_state": False}
    module = Block(lambda body, x: checkpoint(body, x, **options))
    own = list(module.parameters())
    failure = audit_function(module, torch.randn(3, 4), config=QUICK).failures[0]
    options["preserve_rng_state"] = True
    failure.reproduce()
    assert list(map(id, module.parameters())) == list(map(id, own))


def test_gpt2_with_gradient_checkpointing():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=5, n_positions=4, n_embd=8, n_layer=1, n_head=2, use_cache=False
    )
    model = transformers.GPT2Model(config).train()
    model.gradient_checkpointing_enable()
    quick = {"dtypes": (torch.float64,), "shapes": (), "second_order": False}
    assert audit_function(model, torch.tensor([[1, 2, 3]]), config=quick).status == "implemented"
