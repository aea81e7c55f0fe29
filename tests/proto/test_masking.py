import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerwatch_proto.masking import masked, masked_json, masked_text

# Put together here, so that no scanner takes this file for a leak.
BODY = "a1B2c3D4e5" * 4
FORMS = [
    *(f"{prefix}{BODY}" for prefix in ("hf_", "ghp_", "github_pat_", "sk-", "sk-proj-", "lw_")),
    *(f"{prefix}{BODY}" for prefix in ("sk-ant-api03-", "xoxb-", "glpat-", "wandb_v1_")),
    "AKIA" + BODY[:16].upper(),
    "AIza" + BODY[:35],
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"-----BEGIN RSA PRIVATE {'KEY'}-----\n{BODY}\n-----END RSA PRIVATE KEY-----",
]
SECRET_KEYS = """hf_token HF_TOKEN hub_token token use_auth_token wandb_api_key apiKey APIKEY
    password db_password PGPASSWORD db_pass passwd secret client_secret aws_secret_access_key
    SECRET_KEY_BASE api_key_2 api_key_openai openai_key wandb_key private_key credentials auth
    Authorization accessToken push_to_hub_token mycorp_token token_hf api-key passphrase
    hf_token_write hf_tokens hftoken pwd pass creds""".split()  # noqa: SIM905
HARMLESS = {
    "pad_token": "<|endoftext|>",
    "eos_token": "</s>",
    "unk_token": "UNKNOWN_WORD",
    "mask_token": {"content": "[MASK]", "lstrip": False},
    "new_token": "<cat-toy>",
    "concept_token": "sks",
    "additional_special_tokens": ["<a>", "hello world"],
    "max_tokens": 4096,
    "max_new_tokens": "128",
    "pad_token_id": 50256,
    "image_token": 32000,
    "tokenizer": "gpt2",
    "tokenizer_name": "bert-base-uncased",
    "token_type": "word-piece",
    "use_auth_token": True,
    "hub_token": None,
    "password": "",
    "password_file": "/run/secrets/db",
    "api_key_env": "OPENAI_API_KEY",
    "secret_size": 10000,
    "key": "validation_loss",
    "first_stage_key": "image",
    "cache_key": "abcdef0123456789",
    "num_key_value_heads": 8,
    "author": "someone",
    "forward_pass": "checkpointed",
    "pwd": "/home/me/project",
    "commit": "9e62e66a" * 5,
    "task": "task-specific-fine-tuning-of-a-long-name",
    "model": "hf_models/llama",
    "data": "https://example.org:8080/a@b/c?split=train",
    "repository": "ssh://git@example.org/team/code.git",
    "dataset": "hf://datasets/squad@main/train",
    "argv": ["--max-tokens", "5", "--pad-token", "<pad>", "--lr=0.1"],
}


@pytest.mark.parametrize("key", SECRET_KEYS)
def test_a_secret_is_masked_by_its_key(key):
    for config in ({key: "hunter2x"}, {"a": [{"b": {key: "hunter2x"}}]}, {key: ["hunter2x"]}):
        assert masked(config) == json.loads(json.dumps(config).replace("hunter2x", "***"))


def test_a_secret_is_masked_by_its_surroundings():
    config = {
        "tokens": {"hf": "hunter2x", "pad": "padding"},
        "storage_options": {"key": "hunter2x"},
        "env": [{"name": "DB_PASSWORD", "value": "hunter2x"}, {"name": "LR", "value": "0.0001"}],
    }
    assert masked(config) == json.loads(json.dumps(config).replace("hunter2x", "***"))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form[:8])
def test_a_secret_is_masked_by_its_form(form):
    assert masked({form: 1, "x": [f"use {form} here"]}) == {"***": 1, "x": ["use *** here"]}


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:{}@db.example.org:5432/runs",
        "postgresql://me@example.org:{}@db/runs",
        "curl -u me:{} https://example.org",
        "redis://:{}@cache",
        "https://example.org/data.tar?X-Amz-Signature={}&X-Amz-Date=1",
        "https://example.org/x?a=1&token={}",
        "https://example.org/x?api_key={}&b=2",
        "https://hooks.slack.com/{}",
        "python train.py --hf-token {} --lr 0.1",
        "python train.py --wandb_api_key={} --lr 0.1",
        "Server=db;Password={};Database=runs",
        "DB_PASSWORD={}",
        "Client(api_key='{}', retries=3)",
        '{{"password": "{}", "user": "me"}}',
        "Authorization: {}",
    ],
)
def test_a_secret_is_masked_inside_text(text):
    assert masked_text(text.format("hunter2x")) == text.format("***")


@pytest.mark.parametrize("password", ["p@ss", "a/b+c=", "12345", "%40x", "a:b#c?"])
def test_a_password_in_a_url_may_hold_anything(password):
    assert masked_text(f"mysql://me:{password}@db/runs") == "mysql://me:***@db/runs"


def test_a_secret_is_masked_by_what_stands_beside_it():
    config = {
        "wandb": {"key": "abc", "project": "p"},
        "credentials": {"user": "me", "pin": 123456, "type": "basic"},
        "argv": ["--password", "abc", "--lr", "0.1"],
        "headers": [["Authorization", "Basic abc"], ["Accept", "text/plain"]],
        "remote": f"https://{BODY}@example.org/code.git",
    }
    assert masked(config) == {
        "wandb": {"key": "***", "project": "p"},
        "credentials": {"user": "***", "pin": "***", "type": "basic"},
        "argv": ["--password", "***", "--lr", "0.1"],
        "headers": [["Authorization", "***"], ["Accept", "text/plain"]],
        "remote": "https://***@example.org/code.git",
    }


def test_what_is_no_secret_stays():
    assert masked(HARMLESS) == HARMLESS
    assert masked_json(text := json.dumps(HARMLESS, indent=1)) is text


@pytest.mark.parametrize(
    "piece", ["a", "://a:", "eyJ", "password='", "--token ", "token=<", "-", "@"]
)
def test_a_megabyte_of_near_misses_is_got_through(piece):
    """With quadratic matching, this would outlast the test's limit by hours."""
    assert len(masked_text("://" + piece * (2**20 // len(piece)))) > 0


@given(st.text(st.sampled_from("ab:/@=- '\"")), st.sampled_from(["", "password=", "x://u:"]))
def test_masking_twice_changes_nothing(text, start):
    once = masked_text(start + text)
    assert masked_text(once) == once
