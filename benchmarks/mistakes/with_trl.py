"""TRL's trainers, with their defaults."""

import random
import tempfile

import peft
import tokenizers
import transformers as tf
import trl
from datasets import Dataset

from benchmarks.mistakes import corpus
from benchmarks.mistakes.setups import Job, stack
from benchmarks.mistakes.with_trainer import QUIET, TEXT, llama, shifted_text, trained_only
from layerwatch.integrations.transformers import LayerwatchCallback


def tokenizer():
    vocabulary = {"<pad>": corpus.PAD, "<end>": corpus.END} | {chr(n): n for n in range(2, 128)}
    by_character = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=by_character, pad_token="<pad>", eos_token="<end>"
    )


def sentences():
    return [{"text": line} for line in corpus.lines()[:3500]]


def completions():
    return [{"prompt": line[:10], "completion": line[10:]} for line in corpus.lines()[:3500]]


def preferences():
    """A line's own end is preferred to the same letters in any order."""
    ends = [(line[:10], line[10:24]) for line in corpus.lines()[:3500]]
    return [
        {"prompt": start, "chosen": end, "rejected": "".join(random.sample(end, len(end)))}
        for start, end in ends
    ]


def train(
    job: Job,
    kind=trl.SFTTrainer,
    config=trl.SFTConfig,
    model=llama,
    dataset=sentences,
    lora=None,
    **changes,
):
    callback = LayerwatchCallback(**job.options)
    with tempfile.TemporaryDirectory() as folder:
        # The trainers load their reference model from where the model came from.
        model = model()
        model.save_pretrained(folder)
        model.config.name_or_path = folder
        chosen = {"max_steps": job.steps, "seed": job.seed, "bf16": False}
        built = kind(
            model=model,
            args=config(folder, **QUIET | chosen | changes),
            train_dataset=Dataset.from_list(dataset()),
            processing_class=tokenizer(),
            peft_config=lora,
            callbacks=[callback],
        )
        built.remove_callback(tf.PrinterCallback)
        built.train()
    return callback.run


def scorer():
    return tf.LlamaForSequenceClassification(tf.LlamaConfig(**TEXT, num_labels=1))


add = stack("TRL", train, is_held_out=True)
add("fine-tuning")
add(
    "completions, with LoRA",
    dataset=completions,
    lora=peft.LoraConfig(task_type="CAUSAL_LM"),
    learning_rate=1e-3,
)
add(
    "preferences",
    kind=trl.DPOTrainer,
    config=trl.DPOConfig,
    dataset=preferences,
    learning_rate=1e-4,
)
add(
    "a reward model",
    kind=trl.RewardTrainer,
    config=trl.RewardConfig,
    model=scorer,
    dataset=preferences,
)
add(
    "labels shifted in the dataset too",
    "label_offset",
    dataset=lambda: [{k: v.tolist() for k, v in row.items()} for row in shifted_text()],
)
add("weights in bfloat16", "rounded_updates", model=lambda: llama().bfloat16())
add(
    "a name that matches only the last norm",
    "mostly_frozen",
    model=lambda: trained_only(llama(), "layer.1", "model.norm"),
)
