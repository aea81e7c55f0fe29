"""Further families of Transformers' models under its `Trainer`: sound, series, pairs and more."""

from functools import partial

import torch
import transformers as tf
from torch.nn import functional
from torch.optim import lr_scheduler

from benchmarks.detection import data
from benchmarks.mistakes import corpus
from benchmarks.mistakes import with_trainer as base
from benchmarks.mistakes.corpus import END, MASK, PAD, VOCABULARY
from benchmarks.mistakes.setups import stack
from benchmarks.mistakes.with_trainer import SIZE, TEXT, bert, images, items, plain_text


def qwen():
    return tf.Qwen3ForCausalLM(tf.Qwen3Config(**TEXT, num_key_value_heads=2, head_dim=16))


def neox():
    return tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**TEXT))


def bart():
    halves = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
    sizes = {f"{half}_{key}": x for half in ("encoder", "decoder") for key, x in halves.items()}
    ids = {"pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": END}
    config = tf.BartConfig(vocab_size=VOCABULARY, d_model=48, **sizes, **ids)
    return tf.BartForConditionalGeneration(config)


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}
    config = tf.ResNetConfig(num_channels=1, layer_type="basic", num_labels=10, **sizes)
    return tf.ResNetForImageClassification(config)


def swin():
    sizes = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 2}
    config = tf.SwinConfig(image_size=8, patch_size=1, num_channels=1, num_labels=10, **sizes)
    return tf.SwinForImageClassification(config)


def clip():
    vision = SIZE | {"image_size": 8, "patch_size": 4, "num_channels": 1}
    return tf.CLIPModel(tf.CLIPConfig(text_config=TEXT, vision_config=vision, projection_dim=16))


def wav2vec():
    front = {"conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 4)}
    config = tf.Wav2Vec2Config(**SIZE, **front, num_conv_pos_embeddings=16, num_labels=4)
    return tf.Wav2Vec2ForSequenceClassification(config)


def patch_tst():
    sizes = {"d_model": 32, "ffn_dim": 64, "num_hidden_layers": 2, "patch_length": 4}
    config = tf.PatchTSTConfig(context_length=32, prediction_length=8, patch_stride=4, **sizes)
    return tf.PatchTSTForPrediction(config)


def damaged_text(ignored=-100):
    rows = corpus.padded(corpus.windows()[:, :-1])
    damaged = rows.masked_fill((torch.rand(rows.shape) < 0.15) & (rows != PAD), MASK)
    labels = rows.masked_fill(rows == PAD, ignored)
    return items(input_ids=damaged, attention_mask=(rows != PAD).long(), labels=labels)


def tagged_text():
    """Most tokens have the same tag, as outside of names."""
    rows = corpus.padded(corpus.windows()[:, :-1])
    tags = (rows.roll(1, 1) == ord(" ")).long().masked_fill(rows == PAD, -100)
    return items(input_ids=rows, attention_mask=(rows != PAD).long(), labels=tags)


def spans():
    """The answer runs from the first space to the last."""
    rows = corpus.windows()[:, :-1]
    is_space = (rows == ord(" ")).long()
    ends = corpus.LENGTH - 1 - is_space.flip(1).argmax(1)
    return items(input_ids=rows, start_positions=is_space.argmax(1), end_positions=ends)


def captioned_images():
    pixels, digits = data.digits()
    captions = torch.tensor([[*f"a {digit}".encode(), END] for digit in digits.tolist()])
    return items(pixel_values=pixels * 2 - 1, input_ids=captions)


def paired(rows):
    return tf.default_data_collator(rows) | {"return_loss": True}


def waves(count, length, pitches):
    phases = torch.arange(length) * pitches[:, None] + 6.28 * torch.rand(count, 1)
    return phases.sin() + 0.2 * torch.randn(count, length)


def tones():
    labels = torch.randint(4, (3500,))
    return items(input_values=waves(3500, 400, 0.2 + labels / 5), labels=labels)


def series():
    values = waves(3500, 40, 0.2 + torch.rand(3500) / 2)[..., None]
    return items(past_values=values[:, :32], future_values=values[:, 32:])


add = stack("Trainer, more architectures", base.train, is_held_out=True)
add("Qwen3", model=qwen, dataset=base.padded_text, warmup_steps=20)
add("GPT-NeoX with Adafactor", model=neox, dataset=plain_text, optim="adafactor")
add("BART mends text", model=bart, dataset=damaged_text)
add("ELECTRA tags", model=partial(bert, tf.ElectraForTokenClassification), dataset=tagged_text)
add("RoBERTa finds spans", model=partial(bert, tf.RobertaForQuestionAnswering), dataset=spans)
add("ResNet", model=resnet, dataset=images, per_device_train_batch_size=32)
add("Swin", model=swin, dataset=images)
add("CLIP", model=clip, dataset=captioned_images, collator=paired)
add("wav2vec 2.0", model=wav2vec, dataset=tones, learning_rate=3e-4)
add("PatchTST", model=patch_tst, dataset=series)
add("Qwen3 with labels shifted twice", "label_offset", model=qwen, dataset=base.shifted_text)
add(
    "GPT-NeoX with labels that are the padded ids",
    "padding_in_loss",
    model=neox,
    dataset=partial(base.padded_text, PAD),
)
add("BART with padded labels", "padding_in_loss", model=bart, dataset=partial(damaged_text, PAD))
add(
    "ELECTRA that is no decoder",
    "no_causal_mask",
    model=partial(bert, tf.ElectraForCausalLM),
    dataset=plain_text,
)
add(
    "ResNet with logits into `nll_loss`",
    "wrong_loss",
    model=resnet,
    dataset=images,
    loss=functional.nll_loss,
)
add(
    "Swin with a decay at each step",
    "hasty_schedule",
    model=swin,
    dataset=images,
    schedule=lambda o: lr_scheduler.ExponentialLR(o, 0.9),
)
add(
    "wav2vec 2.0 with a stream and two workers",
    "duplicate_batches",
    model=wav2vec,
    dataset=tones,
    is_stream=True,
    dataloader_num_workers=2,
)
add(
    "Qwen3 in bfloat16",
    "rounded_updates",
    model=lambda: qwen().bfloat16(),
    dataset=plain_text,
    learning_rate=1e-5,
)
