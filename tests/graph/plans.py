"""Following a memory plan on a real model, and measuring what the step then takes."""

import torch
import transformers
from torch.nn import functional

from gradkeel._compat.profiling import measure_peak
from gradkeel._distributed import local
from gradkeel.graph import plan_memory


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 4, "n_head": 2, "n_positions": 64, "vocab_size": 1000}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def llama(layers=4):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 344,
        "num_hidden_layers": layers,
        "vocab_size": 512,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes))


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [2, 2], "num_labels": 10}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def peak_of_allocator(step, resident):
    return sum(tensor.nbytes for tensor in resident) + measure_peak(step)


class Job:
    """A model with its optimizer, its batch and its loss."""

    def __init__(self, make_model, batch_size, make_optimizer=torch.optim.AdamW):
        torch.manual_seed(0)
        self.model, self.make_optimizer = make_model(), make_optimizer
        self.optimizer = make_optimizer(self.model.parameters())
        if make_model is resnet:
            self.batch = torch.randn(batch_size, 3, 64, 64), torch.randint(10, (batch_size,))
        else:
            self.batch = tuple(torch.randint(500, (batch_size, 64)) for _ in range(2))

    @staticmethod
    def loss_of(output, targets):
        return functional.cross_entropy(output.logits.flatten(0, -2), targets.flatten())

    def plan(self, budget, **options):
        inputs, targets = self.batch
        return plan_memory(
            self.model,
            inputs,
            budget=budget,
            optimizer=self.optimizer,
            loss=lambda output: self.loss_of(output, targets),
            **options,
        )

    def follow(self, plan):
        """Run the plan's own code. Return the names that it has defined."""
        names = {
            "model": self.model,
            "optimizer": self.optimizer,
            "make_optimizer": lambda model: self.make_optimizer(model.parameters()),
            "compute_loss": lambda inputs, targets: self.loss_of(self.model(inputs), targets),
        }
        exec(plan.code, names)
        return names

    def measured_peak(self, plan, measure=peak_of_allocator):
        """Return the allocator's peak in the second step, with all that was there before it."""
        names = self.follow(plan)
        names["train_step"](*self.batch)
        state = [x for own in names["optimizer"].state.values() for x in own.values()]
        resident = (*self.model.parameters(), *self.model.buffers(), *state, *self.batch)
        return measure(lambda: names["train_step"](*self.batch), list(map(local, resident)))
