"""LAYERWATCH_SERVER=local python examples/with_transformers.py README.md"""

import argparse
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from layerwatch.integrations.transformers import LayerwatchCallback

MODEL, LENGTH = "distilbert/distilgpt2", 32

parser = argparse.ArgumentParser(description=f"Fine-tune {MODEL} on a text file.")
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=40)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
ids = tokenizer(options.text.read_text(encoding="utf-8"), verbose=False)["input_ids"]
windows = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]
examples = [{"input_ids": window, "labels": window} for window in windows]

callback = LayerwatchCallback(name="distilgpt2", project="examples")
with tempfile.TemporaryDirectory() as folder:
    Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=options.steps,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=examples[4:],
        eval_dataset=examples[:4],
        callbacks=[callback],
    ).train()
print(f"run {callback.run.id}")
