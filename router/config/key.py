"""Checks an API key that an operator has set.

A template that no tool filled in leaves a placeholder such as `$TEAM_KEY` as the key, and anyone
could guess that. So placeholders are refused. A random key may hold any punctuation, so a sign such
as a leading `$` counts only together with something that looks like a variable's name.
"""

import re
from typing import Annotated

from pydantic import AfterValidator, SecretStr

PLACEHOLDER_ADVICE = (
    "a key must not be a variable's name: give the key itself or, in the config file, ${NAME} "
    "with no default"
)

_ANY_NAME = r"[A-Za-z_][\w.-]*"
_CAPITALS = r"[A-Z][A-Z0-9_]{2,99}"
# TEAM_KEY, team_key or teamKey
_USUAL_NAME = r"(?:[A-Z_][A-Z0-9_]*|[a-z]+(?:_[a-z0-9]+)+|[\w.-]*(?i:key|token))"

# A flag or a variable is split into keys at spaces, so these also match a placeholder's first word.
_WHOLE_KEYS = (
    rf"\$+{_USUAL_NAME}",  # a shell
    rf"\$+\{{(?:{_ANY_NAME}(?:\}}|[:?=+|].*))?",  # ${name}, ${name:-default}, ${env:name}
    rf"\$+\((?:{_ANY_NAME}(?:\)|\s.*)?|<.*)?",  # Kubernetes, make, $(cat file)
    rf"\$?\{{\{{-?(?:\s.*|\.?{_ANY_NAME}(?:[\s|].*)?|.*\}}\}})?",  # Jinja, Helm, GitHub Actions
    r"<%=?(?:\s.*|.*%>)?",  # ERB
    rf"%{_USUAL_NAME}%|%\({_ANY_NAME}\)s",  # Windows, Python
    rf"[{{<]\$?{_USUAL_NAME}[}}>]|@{_USUAL_NAME}@|__{_USUAL_NAME}__",  # templates for sed and kin
    r"(?:os\.environ|os\.getenv|process\.env)[/.:(\[].*",  # LiteLLM, and code
    rf"(?i:env)(?:://|[:./]){_USUAL_NAME}",
    r"(?:[$%#]?\{|[$%]_*)(?i:env)[:.({\[].*|(?i:env)[(\[].*[)\]]",  # $env:name, {env.name}
    r"!(?:ENV|env|env_var|secret)(?:\s.*)?",  # a YAML tag, out of its file
)
_PARTS_OF_KEYS = (rf"\$\{{{_CAPITALS}[}}:-]", rf"\$\({_CAPITALS}\)", r"\$[A-Z]{2,40}_[A-Z_]{3}")

_WHOLE = re.compile("|".join(_WHOLE_KEYS))
_PART = re.compile("|".join(_PARTS_OF_KEYS))


def check_key(key: SecretStr) -> SecretStr:
    if is_placeholder(key.get_secret_value()):
        raise ValueError(PLACEHOLDER_ADVICE)
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")
    return key


Key = Annotated[SecretStr, AfterValidator(check_key)]


def is_placeholder(key: str) -> bool:
    key = key.strip("\"'`")  # An env file keeps the quotes that a shell would remove.
    return bool(_WHOLE.fullmatch(key) or _PART.search(key))
