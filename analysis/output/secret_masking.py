"""Masks the values of options that are named like secrets, wherever they appear."""

import re
from collections.abc import Mapping
from typing import Any

_MASK = "***"
# It matches the last words of a name, so `hf_token` is a secret and `token_dropout` is not.
_SECRET_NAME = re.compile(
    r"(?:^|[^a-z])(?:(?P<token>(?:access|api|auth)?token)|secrets?|pass(?:word|wd|phrase)|pwd"
    r"|credentials?|auth(?:orization)?|(?:api|access|secret|private|license|wandb)[_-]?key)$"
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# A shorter value is masked in text only after `=`, `: ` or a quote: it may be an ordinary word.
_MIN_DISTINCTIVE_LENGTH = 8


class SecretMasker:
    """Masks the secrets of the raw scenario data `settings`.

    Different secrets get different masks: otherwise two cases of a varied secret would merge.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._mask_by_secret: dict[str, str] = {}
        self._mask_mapping(settings)  # This collects the secrets.

    def _mask_mapping(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the raw scenario data `options` with every secret masked."""
        return {
            name: self.mask_option(str(name), value, can_mask_mapping="kind" in options)
            for name, value in options.items()
        }

    def mask_option(self, name: str, value: object, can_mask_mapping: bool = False) -> object:
        """Return `value` masked if `name` is a secret's, and otherwise the secrets inside it.

        Without `can_mask_mapping`, a mapping may be a group of workers or a named case, whose name
        is free. A number under `token` is an index into a vocabulary, and stays.
        """
        if isinstance(value, list):
            return [self.mask_option(name, item, can_mask_mapping) for item in value]
        match = _SECRET_NAME.search(_CAMEL_CASE_BOUNDARY.sub("_", name).lower())
        if isinstance(value, Mapping):
            if match and can_mask_mapping:
                return {key: self.mask_option(name, item, True) for key, item in value.items()}
            return self._mask_mapping(value)
        if match and value and (type(value) is str or (type(value) is int and not match["token"])):
            secret_count = len(self._mask_by_secret)
            new_mask = f"{_MASK} ({secret_count + 1})" if secret_count else _MASK
            return self._mask_by_secret.setdefault(str(value), new_mask)
        return value

    def mask_text(self, text: str) -> str:
        """Return `text`, such as a label or an error message, with every secret masked."""
        for secret in sorted(self._mask_by_secret, key=len, reverse=True):
            pattern = re.escape(secret)
            if len(secret) < _MIN_DISTINCTIVE_LENGTH:
                pattern = rf"(?:(?<=[='])|(?<=: )){pattern}(?![\w.])"
            text = re.sub(pattern, self._mask_by_secret[secret], text)
        return _URL_CREDENTIALS.sub(_MASK, text)
