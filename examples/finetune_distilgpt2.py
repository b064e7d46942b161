"""Fine-tune distilgpt2 on a UTF-8 text file with the transformers Trainer.

python examples/finetune_distilgpt2.py book.txt [--optimizer adamw]
"""

import argparse
from pathlib import Path

import torch
import transformers

from gradkeel.integrations.transformers import bge_adam

CONTEXT = 64
MIN_WINDOWS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--optimizer", choices=["bgeadam", "adamw"], default="bgeadam")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--output", help="a folder to save the tuned model in")
    options = parser.parse_args()
    try:
        text = options.text.read_text(options.encoding)
    except (OSError, UnicodeError, LookupError) as error:
        parser.error(f"cannot read {options.text} (see --encoding): {error}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < MIN_WINDOWS * CONTEXT:
        parser.error(f"{options.text} has {len(tokens)} tokens; it needs {MIN_WINDOWS * CONTEXT}")
    windows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
    held_out = min(len(windows) // MIN_WINDOWS, 32)

    args = transformers.TrainingArguments(
        output_dir=options.output or ".",
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        weight_decay=0.01,
        logging_steps=10,
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model),
        args,
        train_dataset=windows[:-held_out],
        eval_dataset=windows[-held_out:],
        processing_class=tokenizer,
        data_collator=transformers.default_data_collator,  # GPT-2 has no padding token.
        # The one line that differs from training with the Trainer's AdamW.
        optimizer_cls_and_kwargs=bge_adam(args) if options.optimizer == "bgeadam" else None,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"{options.optimizer}: validation loss {before:.4f} -> {after:.4f}")
    if options.output:
        trainer.save_model()


if __name__ == "__main__":
    main()
