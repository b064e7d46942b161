"""BGEAdam's settings and messages under the real trainers."""

import pickle

import lightning
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from gradkeel import BGEAdam, GradkeelWarning
from gradkeel.integrations.transformers import bge_adam
from tests.helpers import assert_identical


def make_model(vocabulary):
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=vocabulary, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    )


def make_trainer(folder, **settings):
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = TrainingArguments(str(folder), max_steps=1, max_grad_norm=0, **options)
    return Trainer(
        args=args,
        model_init=lambda: make_model(9),
        train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8,
        optimizer_cls_and_kwargs=bge_adam(args, **settings),
    )


def test_each_trial_of_a_search_trains_with_its_own_settings(tmp_path):
    trainer = make_trainer(tmp_path, eps=1e-5)
    for rate, beta in (1e-2, 0.8), (1e-4, 0.7):
        # A search sets these attributes and calls train(), which builds a new optimizer.
        trainer.args.learning_rate, trainer.args.adam_beta1 = rate, beta
        trainer.train()
        for group in trainer.optimizer.param_groups:
            assert (group["initial_lr"], group["betas"][0], group["eps"]) == (rate, beta, 1e-5)


def test_narrow_state_resumes_exactly_under_the_trainer(tmp_path):
    def train(folder, checkpoint=None):
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 2}
        args = TrainingArguments(str(tmp_path / folder), max_steps=4, **options)
        trainer = Trainer(
            args=args,
            model_init=lambda: make_model(vocabulary=1100),
            train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32,
            optimizer_cls_and_kwargs=bge_adam(args, single_pass=True, state_bits=8),
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        table = trainer.model.transformer.wte.weight
        assert trainer.optimizer.state[table]["exp_avg"].dtype == torch.uint8
        return trainer.model.state_dict()

    whole = train("whole")
    assert_identical(train("resumed", str(tmp_path / "whole/checkpoint-2")), whole)


def test_the_keywords_are_a_dict_that_can_be_edited_and_pickled(tmp_path):
    args = TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    kind, keywords = bge_adam(args)
    keywords["eps"] = 0.5
    args.learning_rate, args.adam_epsilon = 0.25, 1e-3
    for given in keywords, pickle.loads(pickle.dumps(keywords)):
        assert isinstance(given, dict)
        assert given.get("lr") == dict(given.items())["lr"] == 0.25
        defaults = kind([torch.ones(1)], **given).defaults
        assert (defaults["lr"], defaults["eps"]) == (0.25, 0.5)


def test_warnings_name_the_parameter_under_the_trainer(tmp_path):
    def poisoned():
        model = make_model(9)
        model.transformer.ln_f.bias.register_hook(lambda grad: grad * torch.nan)
        return model

    trainer = make_trainer(tmp_path)
    trainer.model_init = poisoned
    with pytest.warns(GradkeelWarning, match=r"parameter 'transformer\.\w+"):
        trainer.train()
    assert "param_names" not in trainer.optimizer.param_groups[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_warnings_name_the_parameter_under_lightning():
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(2, 1, bias=False)

        def training_step(self, batch):
            return self.head(batch).sum() * torch.nan

        def configure_optimizers(self):
            return BGEAdam(self.parameters())

    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True)
    with pytest.warns(GradkeelWarning, match=r"parameter 'head\.weight'"):
        trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(1, 2)))


@pytest.mark.parametrize("in_backward", [False, True])
def test_muon_keeps_the_trainers_weight_decay_and_resumes_exactly(tmp_path, in_backward):
    def train(folder, checkpoint=None):
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 2}
        args = TrainingArguments(
            str(tmp_path / folder), max_steps=4, weight_decay=0.1, max_grad_norm=0, **options
        )
        trainer = Trainer(
            args=args,
            model_init=lambda: make_model(9),
            train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32,
            optimizer_cls_and_kwargs=bge_adam(
                args,
                muon={"*.c_proj": "adam"} if in_backward else True,
                step_in_backward=in_backward,
            ),
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        groups = trainer.optimizer.param_groups
        assert [(x["update"], x["weight_decay"]) for x in groups] == [
            ("muon", 0.1),
            ("adam", 0.1),
            ("adam", 0),
        ]
        assert len(groups[0]["params"]) == (2 if in_backward else 4)
        return trainer.model.state_dict()

    whole = train("whole")
    assert_identical(train("resumed", str(tmp_path / "whole/checkpoint-2")), whole)


def test_muon_keywords_need_a_trainer(tmp_path):
    kind, keywords = bge_adam(TrainingArguments(str(tmp_path), use_cpu=True), muon=True)
    with pytest.raises(RuntimeError, match=r"use BGEAdam\.with_muon"):
        kind([torch.ones(2, 2)], **keywords)
