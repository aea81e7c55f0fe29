"""Transformers' models under its `Trainer`, with and without PEFT. None logs more than it would."""

import tempfile
from functools import partial

import peft
import torch
import transformers as tf
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from benchmarks.detection import data
from benchmarks.mistakes import corpus
from benchmarks.mistakes.corpus import END, MASK, PAD, VOCABULARY
from benchmarks.mistakes.setups import Job, stack
from layerwatch.integrations.transformers import LayerwatchCallback

SIZE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SIZE | {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": END,
    "eos_token_id": END,
}
QUIET = {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}


def llama(**changes):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT | changes))


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
    return tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=VOCABULARY, bos_token_id=END, eos_token_id=END, **sizes)
    )


def bert(head, **changes):
    return head(head.config_class(**TEXT, max_position_embeddings=64, **changes))


def mixture(kind, **changes):
    return kind(
        kind.config_class(**TEXT | {"intermediate_size": 32}, num_key_value_heads=2, **changes)
    )


def vit(**changes):
    config = tf.ViTConfig(
        **SIZE, image_size=8, patch_size=2, num_channels=1, num_labels=10, **changes
    )
    return tf.ViTForImageClassification(config)


def t5():
    sizes = {"d_model": 48, "d_ff": 96, "d_kv": 12, "num_layers": 1, "num_heads": 4}
    config = tf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=PAD, **sizes)
    return tf.T5ForConditionalGeneration(config)


def with_lora(model, **changes):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **changes))


def trained_only(model, *parts):
    for name, parameter in model.named_parameters():
        parameter.requires_grad = any(part in name for part in parts)
    return model


def items(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def plain_text():
    rows = corpus.windows()[:, :-1]
    return items(input_ids=rows, labels=rows)


def shifted_text():
    rows = corpus.windows()
    return items(input_ids=rows[:, :-1], labels=rows[:, 1:])


def packed_text():
    rows = corpus.windows()[:, :-1]
    rows = rows.masked_fill(torch.rand(rows.shape) < 0.08, END)
    return items(input_ids=rows, labels=rows)


def padded_text(ignored=-100):
    rows = corpus.padded(corpus.windows()[:, :-1])
    labels = rows.masked_fill(rows == PAD, ignored)
    return items(input_ids=rows, attention_mask=(rows != PAD).long(), labels=labels)


def prompts_only():
    """The answers, which alone count, have been cut off."""
    rows = corpus.windows()[:, :-1]
    return items(input_ids=rows, labels=torch.full_like(rows, -100))


def masked_text():
    rows = corpus.windows()[:, :-1]
    chance = torch.rand(rows.shape)
    return items(
        input_ids=rows.masked_fill(chance < 0.12, MASK), labels=rows.where(chance < 0.15, -100)
    )


def scored_text(is_class=True):
    """The target is how many of a row's characters are spaces."""
    rows = corpus.padded(corpus.windows()[:, :-1])
    spaces = (rows == ord(" ")).sum(1)
    labels = (spaces > 3).long() if is_class else spaces / 8
    return items(input_ids=rows, attention_mask=(rows != PAD).long(), labels=labels)


def images():
    pixels, digits = data.digits()
    return items(pixel_values=pixels * 2 - 1, labels=digits)


def of_logits(criterion):
    """As a `compute_loss_func`."""
    return lambda outputs, labels, **_: criterion(outputs.logits, labels)


def by_position(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(
    job: Job,
    model,
    dataset,
    loss=None,
    schedule=None,
    after=None,
    is_stream=False,
    collator=None,
    **changes,
):
    model, rows, callback = model(), dataset(), LayerwatchCallback(**job.options)
    with tempfile.TemporaryDirectory() as folder:
        chosen = {"max_steps": job.steps, "learning_rate": 1e-3, "seed": job.seed}
        arguments = tf.TrainingArguments(folder, **QUIET | chosen | changes)
        optimizer = (
            torch.optim.AdamW(model.parameters(), arguments.learning_rate) if schedule else None
        )
        if after:
            after(model)
        trainer = tf.Trainer(
            model,
            arguments,
            collator,
            train_dataset=corpus.Stream(rows) if is_stream else rows[64:],
            eval_dataset=rows[:64],
            compute_loss_func=loss and of_logits(loss),
            optimizers=(optimizer, schedule and schedule(optimizer)),
            callbacks=[callback],
        )
        trainer.remove_callback(tf.PrinterCallback)
        trainer.train()
    return callback.run


def new_head(model):
    model.classifier = nn.Linear(64, 10)


add = stack("Trainer, Llama", partial(train, model=llama, dataset=plain_text))
add("its default rate", learning_rate=5e-5)
add(
    "warm-up, cosine and evaluation",
    warmup_steps=40,
    lr_scheduler_type="cosine",
    eval_strategy="steps",
    eval_steps=50,
    logging_steps=10,
)
add("accumulation and checkpointing", gradient_accumulation_steps=2, gradient_checkpointing=True)
add("padding that is masked", dataset=padded_text)
add(
    "packed rows, eager attention",
    dataset=packed_text,
    model=partial(llama, attn_implementation="eager"),
)
add("a small set, memorised", dataset=lambda: plain_text()[:96], learning_rate=3e-3)
add("a loss of its own that does not shift", "label_offset", loss=by_position)
add("labels shifted in the dataset too", "label_offset", dataset=shifted_text)
add("labels that are the padded ids", "padding_in_loss", dataset=partial(padded_text, PAD))
add("answers that are cut off", "no_labels", dataset=prompts_only)
add("a schedule for epochs", "hasty_schedule", schedule=lambda o: lr_scheduler.StepLR(o, 10))
add("weights in bfloat16", "rounded_updates", model=lambda: llama().bfloat16(), learning_rate=2e-5)
add("a stream with two workers", "duplicate_batches", is_stream=True, dataloader_num_workers=2)
add("a high rate without warm-up", "attention_collapse", learning_rate=0.1)
add(
    "a name that matches only the last norm",
    "mostly_frozen",
    model=lambda: trained_only(llama(), "layer.1", "model.norm"),
)

add = stack("Trainer, PEFT", partial(train, model=lambda: with_lora(llama()), dataset=plain_text))
add("LoRA")
add(
    "prompt tuning",
    model=lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    ),
)
add("labels shifted in the dataset too", "label_offset", dataset=shifted_text)
add("labels that are the padded ids", "padding_in_loss", dataset=partial(padded_text, PAD))
add(
    "adapters that stay frozen",
    "mostly_frozen",
    model=lambda: trained_only(with_lora(llama()), "norm"),
)

add = stack("Trainer, Mixtral", partial(train, dataset=plain_text))
add(
    "a balancing loss",
    model=partial(
        mixture, tf.MixtralForCausalLM, output_router_logits=True, router_aux_loss_coef=0.02
    ),
)
add(
    "no balancing loss, at a high rate",
    "router_collapse",
    model=partial(mixture, tf.MixtralForCausalLM),
    learning_rate=1e-2,
)
add(
    "a balancing loss with the wrong sign",
    "router_collapse",
    model=partial(
        mixture, tf.MixtralForCausalLM, output_router_logits=True, router_aux_loss_coef=-0.02
    ),
)

add = stack("Trainer, BERT", train)
classifier, regressor = (
    partial(bert, tf.BertForSequenceClassification, num_labels=n) for n in (2, 1)
)
add("masked tokens", model=partial(bert, tf.BertForMaskedLM), dataset=masked_text)
add("classes, with smoothing", model=classifier, dataset=scored_text, label_smoothing_factor=0.1)
add("regression", model=regressor, dataset=partial(scored_text, False))
add("a decoder", model=partial(bert, tf.BertLMHeadModel, is_decoder=True), dataset=plain_text)
add(
    "a language model that is no decoder",
    "no_causal_mask",
    model=partial(bert, tf.BertLMHeadModel),
    dataset=plain_text,
)
add(
    "logits that are not squeezed",
    "wrong_loss",
    model=regressor,
    dataset=partial(scored_text, False),
    loss=functional.mse_loss,
)

add = stack("Trainer, ViT", partial(train, model=vit, dataset=images))
add("classes", eval_strategy="epoch")
add("a linear probe", model=lambda: trained_only(vit(), "classifier"))
add("autocast, with dropout", model=partial(vit, hidden_dropout_prob=0.1), bf16=True)
add(
    "a softmax before the loss",
    "wrong_loss",
    loss=lambda logits, labels: functional.cross_entropy(logits.softmax(1), labels),
)
add("weights in bfloat16", "rounded_updates", model=lambda: vit().bfloat16(), learning_rate=2e-5)
add("a stream with four workers", "duplicate_batches", is_stream=True, dataloader_num_workers=4)
add(
    "a cosine for epochs",
    "hasty_schedule",
    schedule=lambda o: lr_scheduler.CosineAnnealingLR(o, 30),
)
add("a high rate without warm-up", "attention_collapse", learning_rate=0.1)
add(
    "a head that came after the optimizer",
    "unoptimized_parameters",
    schedule=lambda o: lr_scheduler.ConstantLR(o, 1.0),
    after=new_head,
)

add = stack("Trainer, other text models", train)
olmoe = partial(mixture, tf.OlmoeForCausalLM, num_experts=16, num_experts_per_tok=2)
add("GPT-2", model=gpt2, dataset=padded_text)
add("T5 copies its input", model=t5, dataset=padded_text)
add(
    "OLMoE with a balancing loss",
    model=partial(olmoe, output_router_logits=True),
    dataset=plain_text,
)
add(
    "GPT-2 with a loss that does not shift",
    "label_offset",
    model=gpt2,
    dataset=plain_text,
    loss=by_position,
)
add("GPT-2 with answers that are cut off", "no_labels", model=gpt2, dataset=prompts_only)
add("T5 with padded labels", "padding_in_loss", model=t5, dataset=partial(padded_text, PAD))
add(
    "RoBERTa that is no decoder",
    "no_causal_mask",
    model=partial(bert, tf.RobertaForCausalLM),
    dataset=plain_text,
)
add(
    "OLMoE without a balancing loss, at a high rate",
    "router_collapse",
    model=olmoe,
    dataset=plain_text,
    learning_rate=1e-2,
)
