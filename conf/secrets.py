"""Secrets live only in the environment."""

import os
import re

_SECRET_NAME = re.compile(r"(^|[_.])((API_?|ACCESS_|PRIVATE_)?KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$", re.I)
_SHORTEST = 8  # shorter values, such as "1", would be found everywhere


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_secret_key(key: str) -> bool:
    """Of the config. A model's own fields, such as eos_token, are not."""
    return is_secret(key) and not re.search(r"(^|\.)(model|columns)\.", key)


def refusal_of_secret(key: str) -> str:
    return f"{key} would put a secret on record. Export it in your shell; the workers inherit it."


def secrets_in(text: str) -> list[str]:
    """The names of the environment's secrets whose values are in the text."""
    return [name for name, value in os.environ.items() if is_secret(name) and len(value) >= _SHORTEST and value in text]


def redact(text: str) -> str:
    for name in secrets_in(text):
        text = text.replace(os.environ[name], f"<{name}>")
    return text
