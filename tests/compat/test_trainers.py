"""What the callbacks assume of the trainers. A failure here says which assumption has changed."""

import lightning.pytorch as lightning
import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from gradkeel._compat.trainers import (
    call_first,
    calling_trainer,
    lightning_callbacks,
    model_of_calling_trainer,
    unwrap_optimizer,
    wrap_method,
)
from tests.integrations.test_transformers import make_trainer


def test_outside_a_trainer_there_is_none():
    assert calling_trainer(Trainer) == (None, None)
    assert model_of_calling_trainer() is None


def test_the_stack_tells_the_trainer_its_model_and_its_checkpoint(tmp_path):
    seen = []

    class Look(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            inner = type(unwrap_optimizer(optimizer))
            seen.append((*calling_trainer(Trainer), model_of_calling_trainer(), inner))

    for checkpoint in (None, tmp_path / "checkpoint-1"):
        trainer = make_trainer(tmp_path, None, max_steps=2, save_steps=1)
        trainer.add_callback(Look())
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        assert seen.pop() == (trainer, checkpoint, trainer.model, torch.optim.AdamW)


def test_the_last_backward_pass_of_a_step_is_seen_before_clipping(tmp_path):
    trainer, norms = make_trainer(tmp_path, None, max_steps=2), []

    def look(training_step, *args):
        loss = training_step(*args)
        if trainer.accelerator.sync_gradients:
            norms.append(nn.utils.get_total_norm([x.grad for x in trainer.model.parameters()]))
        return loss

    undo = wrap_method(trainer, "training_step", look)
    trainer.train()
    undo()
    assert [norm > 2 * trainer.args.max_grad_norm for norm in norms] == [True, True]
    assert "training_step" not in vars(trainer)


@pytest.mark.filterwarnings("ignore")
def test_lightning_shows_its_module_and_calls_callbacks_in_the_order_of_its_list():
    order = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            assert unwrap_optimizer(self.optimizers()) is self.trainer.optimizers[0]
            return self.weight.sum()

        def configure_optimizers(self):
            assert model_of_calling_trainer() is self
            return torch.optim.SGD(self.parameters())

        def on_after_backward(self):
            order.append(self)

    class Note(lightning.Callback):
        def on_train_start(self, trainer, module):
            assert self in lightning_callbacks(trainer)
            call_first(trainer, self)

        def on_after_backward(self, trainer, module):
            order.append(self)

    first, second, module = Note(), Note(), Module()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=[first, second], **quiet)
    trainer.fit(module, [0])
    assert order == [second, first, module]
