"""Which parameters BGEAdam.with_muon gives to Muon."""

import itertools
import re

import pytest
import torch
import transformers
from torch import nn

from gradkeel import BGEAdam, GradkeelWarning
from gradkeel.optim._muon.shapes import is_stack
from gradkeel.optim._settings import read_rule
from tests.helpers import scripted

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
BERT = "word_embeddings position_embeddings token_type_embeddings"
DECODER = TEXT | {"num_key_value_heads": 2, "pad_token_id": 0}


def names_for(update, optimizer):
    groups = [group for group in optimizer.param_groups if group["update"] == update]
    return [name for group in groups for name in group["param_names"]]


def matrices_left_to_adam(model, **options):
    optimizer, params = BGEAdam.with_muon(model, **options), dict(model.named_parameters())
    assert sorted(names_for("muon", optimizer) + names_for("adam", optimizer)) == sorted(params)
    return [name for name in names_for("adam", optimizer) if params[name].ndim > 1]


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("GPT2LMHeadModel", TEXT, "wte wpe"),
        ("GPT2LMHeadModel", TEXT | {"tie_word_embeddings": False}, "wte wpe lm_head"),
        ("GPT2Model", TEXT, "wte wpe"),
        ("LlamaForCausalLM", DECODER, "embed_tokens lm_head"),
        ("LlamaForSequenceClassification", DECODER, "embed_tokens score"),
        ("MixtralForCausalLM", DECODER, "embed_tokens lm_head"),
        ("BertForMaskedLM", TEXT, BERT),
        ("BertForPreTraining", TEXT, f"{BERT} seq_relationship"),
        ("RobertaForSequenceClassification", TEXT, f"{BERT} out_proj"),
        (
            "T5ForConditionalGeneration",
            TEXT,
            "shared relative_attention_bias relative_attention_bias",
        ),
        (
            "ViTForImageClassification",
            TEXT | {"image_size": 32},
            "embeddings embeddings projection classifier",
        ),
    ],
)
def test_transformers_models(kind, config, expected, layers):
    kind = getattr(transformers, kind)
    with torch.device("meta"):
        model = kind(kind.config_class(num_hidden_layers=layers, **config))
    left = [name.split(".")[-2] for name in matrices_left_to_adam(model)]
    assert sorted(left) == sorted(expected.split())


def test_a_resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2])
    model = transformers.ResNetForImageClassification(config)
    assert matrices_left_to_adam(model) == ["classifier.1.weight"]


def modules(**children):
    return nn.ModuleDict(children)


def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(sizes)))


def tied():
    model = modules(table=nn.Embedding(9, 4), body=nn.Linear(4, 4), out=nn.Linear(4, 9))
    model.out.weight = model.table.weight
    return model


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: mlp(3, 8, 8, 2), "2"),
        (lambda: mlp(3, 8, 8, 1), "2"),
        (lambda: nn.Sequential(mlp(3, 8, 8), mlp(8, 8, 2)), "1.1"),
        (lambda: modules(features=nn.Conv2d(3, 8, 3), classifier=mlp(8, 6, 2)), "classifier.1"),
        (lambda: modules(head=nn.Linear(8, 2), body=mlp(3, 8, 8)), "head"),
        (
            lambda: modules(body=mlp(3, 8), heads=nn.ModuleList([mlp(8, 4, 2), mlp(8, 3)])),
            "heads.0.1 heads.1.0",
        ),
        (
            lambda: modules(body=mlp(3, 8), policy_head=mlp(8, 4), value=nn.Linear(8, 2)),
            "policy_head.0 value",
        ),
        (
            lambda: modules(table=nn.Embedding(9, 4), out=nn.Linear(4, 9), body=mlp(4, 4)),
            "table out",
        ),
        (
            lambda: modules(rnn=nn.LSTM(4, 4), norm=nn.LayerNorm((4, 4)), fc=nn.Linear(4, 2)),
            "norm fc",
        ),
        (lambda: modules(attention=nn.MultiheadAttention(4, 2), fc=nn.Linear(4, 2)), "fc"),
        (lambda: nn.Transformer(8, 2, 1, 2, 8, batch_first=True), ""),
        (tied, "table"),
        (lambda: nn.Sequential(nn.Embedding(4, 4), *mlp(4, 4, 2)), "0 2"),
        (
            lambda: modules(patch_embedding=nn.Conv2d(3, 4, 2), body=mlp(4, 4, 2)),
            "patch_embedding body.1",
        ),
        (lambda: modules(net=mlp(3, 8, 2), ema=mlp(3, 8, 2).requires_grad_(False)), "net.1 ema.1"),
        (lambda: modules(body=mlp(3, 8), actor=mlp(8, 2), critic=mlp(8, 3)), "actor.0 critic.0"),
    ],
)
def test_plain_models(make, expected):
    left = [re.sub(r"\.(weight|bias)$", "", name) for name in matrices_left_to_adam(make())]
    assert list(dict.fromkeys(left)) == expected.split()


def test_wrapped_and_parametrized_models():
    model = mlp(3, 8, 8, 2)
    for layer in model[1:]:
        nn.utils.parametrizations.weight_norm(layer)
    chosen = names_for("muon", BGEAdam.with_muon(torch.compile(model, backend="eager")))
    assert chosen == ["_orig_mod.0.weight", "_orig_mod.1.parametrizations.weight.original1"]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_model():
    model = scripted(nn.Sequential(nn.Embedding(9, 4), nn.Conv1d(4, 2, 5), nn.Linear(4, 2)))
    group = BGEAdam.with_muon(model).param_groups[0]
    assert (group["param_names"], group["stacked"]) == (["1.weight"], False)


def test_experts_are_stacks_and_filters_are_not_whatever_their_shapes():
    model = modules(long=nn.Conv1d(4, 2, 9), short=nn.Conv1d(2, 9, 3), experts=nn.Module())
    model.experts.up, model.experts.down = (
        nn.Parameter(torch.ones(8, *x)) for x in ((4, 16), (16, 4))
    )
    model.prompt, model.v = (nn.Parameter(torch.ones(2, 5, 4)) for _ in range(2))
    model.head = nn.Linear(4, 2)
    stacks = {
        name: is_stack(param, read_rule(group))
        for group in BGEAdam.with_muon(model).param_groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
        if group["update"] == "muon"
    }
    assert stacks == {
        "long.weight": False,
        "short.weight": False,
        "experts.up": True,
        "experts.down": True,
    }


def test_an_override_takes_names_modules_and_patterns():
    model = modules(body=mlp(3, 8, 8, 8), head=nn.Linear(8, 2))
    assert matrices_left_to_adam(model, override={"head": "muon"}) == []
    override = {"body.*.weight": "adam", "body.1": "muon"}
    assert names_for("muon", BGEAdam.with_muon(model, override=override)) == ["body.1.weight"]
    assert matrices_left_to_adam(tied(), override={"out.weight": "muon"}) == []


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ({"haed": "adam"}, ValueError, r"override\['haed'\] matches no parameter"),
        ({"0.bias": "muon"}, ValueError, "matches no matrix"),
        ({"0": "sgd"}, ValueError, r"override\['0'\] must be"),
        (["0"], TypeError, "override must be a dict that maps names"),
    ],
)
def test_a_bad_override_is_refused(override, error, message):
    with pytest.raises(error, match=message):
        BGEAdam.with_muon(mlp(3, 8, 2), override=override)


def test_what_is_not_a_finished_model_is_refused():
    with pytest.raises(TypeError, match="takes the model"):
        BGEAdam.with_muon(mlp(3, 2).parameters())
    with pytest.raises(ValueError, match="'weight' has no shape yet"):
        BGEAdam.with_muon(nn.LazyLinear(3))
    with pytest.warns(GradkeelWarning, match="found no hidden matrix"):
        BGEAdam.with_muon(nn.Linear(3, 2))
    with pytest.warns(GradkeelWarning, match="that requires a gradient"):
        BGEAdam.with_muon(modules(body=mlp(3, 4, 4).requires_grad_(False), head=mlp(4, 2)))


def test_printing_shows_the_split():
    model = modules(blocks=nn.ModuleList(mlp(4, 4) for _ in range(3)), fc=nn.Linear(4, 2))
    assert str(BGEAdam.with_muon(model)).splitlines()[-2:] == [
        "Muon updates 3 tensors with 48 elements: blocks.*.0.weight (3)",
        "Adam updates 5 tensors with 22 elements: blocks.*.0.bias (3), fc.weight, fc.bias",
    ]
    assert str(BGEAdam(model.parameters())).endswith(")")
