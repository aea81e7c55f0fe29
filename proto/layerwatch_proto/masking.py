"""Masks secrets: by the key that they stand under, by their well-known forms, and in URLs.

The client masks before anything leaves its process. The server masks too, for the sake of older
clients and of what they have stored. Every pattern takes time in proportion to its text.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal

MASK = "***"

# How a key speaks of its value. Under "token", it may be a credential or a piece of text.
_Sense = Literal["plain", "secret", "token"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_KEY = 200
_SECRET_ENDINGS = (
    *("password", "passwd", "passphrase", "secret", "credential", "authorization", "cookie"),
    *("apikey", "accesskey", "secretkey", "privatekey", "apitoken", "authtoken", "accesstoken"),
    "hftoken",
)
# These also occur inside other names, as in `pass_through`, so they count only as the last word.
_SECRET_LAST_WORDS = {"auth", "bearer", "creds", "jwt", "pw", "sas"}
_LOGIN_WORDS = set(
    "admin db database ftp login mongo mysql pg postgres proxy redis smtp sql ssh user".split()  # noqa: SIM905
)
# A `key` or a `token` that follows one of these is a credential.
_CREDENTIAL_WORDS = set(
    """access account admin anthropic api app auth aws azure bearer bot client cohere comet consumer
    deploy discord encryption gcp gemini gh github gitlab google groq hf hub huggingface kaggle
    layerwatch license master mlflow neptune oauth openai private pypi refresh secret security
    service session signing slack ssh storage subscription telegram vault wandb webhook""".split()  # noqa: SIM905
)
# Their tokens and keys are credentials under any name, as in `hf_token_write`.
_SERVICES = {"gh", "github", "gitlab", "hf", "huggingface", "openai", "wandb"}
# A `token` that follows one of these is a tokenizer's.
_VOCABULARY_WORDS = set(
    """audio begin blank boi bos class cls decoder delimiter end eod eoi eos eot fill image img
    initializer instance mask middle newline pad padding placeholder prefix response sep separator
    sos special start stop suffix text think trigger unk unknown video vision word""".split()  # noqa: SIM905
)
# A key that ends in one of these says something about a secret, and does not hold it.
_DESCRIBING_WORDS = set(
    """arn bits count dim dir enabled env field file filename header id ids index len length loss
    manager method mode name names path prefix provider rate ratio size source ttl type uri url var
    variable version weight""".split()  # noqa: SIM905
)
_PIECE_OF_TEXT = re.compile(r"<.{0,100}>|\[.{0,100}\]|.{0,5}|(/[\w.-]{1,30}){1,20}", re.DOTALL)
_OPTION = re.compile(r"--?[\w.-]+")

_KNOWN_FORMS = re.compile(
    r"""(?<![A-Za-z0-9_-])(?:
        (?:hf|api_org)_[A-Za-z0-9]{30,}                       # Hugging Face
      | (?:lw|wandb_v1|github_pat)_[\w-]{40,}                 # layerwatch, W&B, GitHub
      | (?:gh[pousr]|gsk|r8|npm|[sr]k_(?:live|test))_[A-Za-z0-9]{20,}
      | sk-(?:ant|proj|or|svcacct|admin)-[\w-]{20,} | sk-[A-Za-z0-9]{20,}  # Anthropic, OpenAI
      | (?:glpat|xox[abeprs]|xapp)-[\w-]{10,} | pypi-AgE[\w-]{20,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{35} | ya29\.[\w-]{20,}     # AWS, Google
      | dapi[0-9a-f]{32}                                      # Databricks
      | eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*                  # a JSON web token
    )
    | -----BEGIN[A-Z ]{0,30}PRIVATE\ KEY[\s\S]*?(?:-----END[A-Z ]{0,40}-----|\Z)
    | (?<=\b[Bb]earer\ )[\w.~+/=-]{16,}
    | (?<=hooks\.slack\.com/)[\w/-]+ | (?<=discord\.com/api/webhooks/)[\w/-]+
    | (?<=api\.telegram\.org/bot)[\w:-]+""",
    re.VERBOSE,
)
# People leave `@` and `/` unescaped in passwords. A port before a path is no password.
_URL_PASSWORD = re.compile(
    r"(://[^\s/:\[]{0,200}+:)(?!\d+[/?#])[^\s'\"]{1,300}?@(?=[^\s@/]*+(?!@))"
)
# A token may stand in a user name's place, where a name is short.
_URL_TOKEN = re.compile(r"(?<=://)[\w.~%-]{20,300}+(?=@)")
_URL_PARAMETER = re.compile(
    r"([?&](?:key|sig|token|(?:x-(?:amz|goog)-)?signature)=)[^\s&#'\"]+", re.IGNORECASE
)
# As curl takes it. Docker's `-u 1000:1000` is no login.
_LOGIN_OPTION = re.compile(r"((?<!\S)(?:-u|--user) [A-Za-z][\w.@-]{0,100}+:)[^\s'\"]+")
# As in a command line, a connection string, an object's `repr` or JSON.
_NAME = re.compile(r"(?<![\w.-])(?:(--[\w.-]++) +(?!-)|([\w.-]++)(?:['\"]? ?= ?|['\"]: ?|: ))")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|(?:(?:Basic|Bearer|Token) )?[^\s,;&)}'"]+""")
_NOT_SET = {"none", "null", "true", "false", ""}


def masked(value: Any) -> Any:
    """A copy of what JSON can hold, with its secrets masked."""
    return _masked(value, "", "plain")


def masked_json(text: str) -> str:
    """The very same text, unless it holds a secret."""
    value = json.loads(text)
    return text if (hidden := masked(value)) == value else json.dumps(hidden, ensure_ascii=False)


def masked_text(text: str) -> str:
    text = _KNOWN_FORMS.sub(MASK, text)
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\g<1>{MASK}@", text)
        text = _URL_PARAMETER.sub(rf"\g<1>{MASK}", _URL_TOKEN.sub(MASK, text))
    text = _LOGIN_OPTION.sub(rf"\g<1>{MASK}", text)
    return "".join(_without_named_secrets(text))


def _masked(value: Any, key: str, sense: _Sense) -> Any:
    if isinstance(value, dict):
        # As in a container's environment: `{name: DB_PASSWORD, value: ...}`.
        label = value.get("name", value.get("key"))
        names = {"value": label} if isinstance(label, str) else {}
        return {
            masked_text(name): _masked(
                member, name, _sense_within(sense, key, names.get(name) or name)
            )
            for name, member in value.items()
        }
    if isinstance(value, list):
        return [
            _masked(member, key, _sense_in_list(value, index) if sense == "plain" else sense)
            for index, member in enumerate(value)
        ]
    if isinstance(value, str):
        return MASK if _is_secret(sense, value) else masked_text(value)
    is_number = isinstance(value, int) and not isinstance(value, bool)
    # A password may be all digits. A small number is a setting.
    return MASK if is_number and sense == "secret" and value >= 1000 else value


def _sense_within(outer: _Sense, outer_key: str, key: str) -> _Sense:
    key = key[-_LONGEST_KEY:]
    if outer == "secret" and not _DESCRIBING_WORDS.intersection(_words(key)[-1:]):
        return outer
    # A bare word takes its meaning from its section, as in `wandb: {key: ...}`.
    section = outer_key[-_LONGEST_KEY:].removesuffix("_options")
    if key.lower() in ("key", "token", "pass", "pwd") and _sense(f"{section}.{key}") == "secret":
        return "secret"
    if key.lower() in _SERVICES and section.lower() in ("tokens", "keys"):
        return "secret"
    if key.lower() == "token":
        return _sense(f"{section}.{key}")
    return _sense(key)


def _sense_in_list(items: list[Any], index: int) -> _Sense:
    """An option's value follows it, and so does a header's in a pair."""
    before = items[index - 1] if index else None
    is_name = isinstance(before, str) and len(before) <= _LONGEST_KEY
    if is_name and _OPTION.fullmatch(str(before)) and not _OPTION.fullmatch(str(items[index])):
        return _sense(before)
    is_pair = is_name and len(items) == 2 and re.fullmatch(r"[\w-]+", str(before))
    return "secret" if is_pair and _sense(before) == "secret" else "plain"


def _words(key: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(key)]


@lru_cache(maxsize=8192)
def _sense(key: str) -> _Sense:
    words = _words(key)
    if not words or words[-1] in _DESCRIBING_WORDS:
        return "plain"
    *_, before, last = "", *words
    if last in _SECRET_LAST_WORDS or (last in ("pass", "pwd") and before in _LOGIN_WORDS):
        return "secret"
    if any(word.removesuffix("s").endswith(_SECRET_ENDINGS) for word in words):
        return "secret"
    if ("api", "key") in pairwise(words) or (last == "tokens" and before in ("api", "access")):
        return "secret"
    if last in ("key", "keys", "token") and before in _CREDENTIAL_WORDS:
        return "secret"
    if any(a in _SERVICES and b in ("token", "tokens", "key") for a, b in pairwise(words)):
        return "token"
    if words in (["pass"], ["pwd"]):
        return "token"
    if before == "token" and last in _CREDENTIAL_WORDS:
        return "secret"
    return "token" if last == "token" and before not in _VOCABULARY_WORDS else "plain"


def _is_secret(sense: _Sense, value: str) -> bool:
    if sense == "plain" or value.lower() in _NOT_SET:
        return False
    return sense == "secret" or not _PIECE_OF_TEXT.fullmatch(value)


def _without_named_secrets(text: str) -> Iterator[str]:
    done = 0
    for name in _NAME.finditer(text):
        sense = _sense((name[1] or name[2])[-_LONGEST_KEY:])
        value = sense != "plain" and name.end() > done and _VALUE.match(text, name.end())
        if value and _is_secret(sense, value[0].strip("'\"")):
            quote = value[0][0] if value[0][0] in "'\"" else ""
            yield f"{text[done : value.start()]}{quote}{MASK}{quote}"
            done = value.end()
    yield text[done:]
