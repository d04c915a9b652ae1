"""The secrets in URLs and storage options: what may be shown, and what goes to the server alone."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

_HTTP = re.compile(r"https?://")
# A password may hold "/" or "@". A user's name alone is a secret only in HTTP, where it stands for a token.
_USER = re.compile(r"(?<=://)[^/?:]*:(?!\d+[/?])[^@]*@(?:[^/?]*@)?|(?:(?<=http://)|(?<=https://))[^/?]*@")
_QUERY = re.compile(r"(https?://[^?#]*[?#]|[^?]*\?(?=[\w-]+=))(.*)", re.DOTALL)  # elsewhere "?" is a wildcard
_SIGNATURE = re.compile(r"(?i)(.*(signature|token|secret|password|api[-_]?key)|sig|jwt|hmac|auth)=")
_HARMLESS = re.compile(r"(?i)(id|file|filename|name|path|download|dl|raw|alt|format|generation|versionid)=")
_HARMLESS_OPTIONS = ("cache_storage", "host", "region_name")


def is_http(url: str) -> bool:
    return bool(_HTTP.match(url))


def _split_query(url: str) -> tuple[str, list[str]]:
    match = _QUERY.fullmatch(url)
    return (match[1][:-1], match[2].split("&")) if match else (url, [])


def _join_query(address: str, fields: list[str]) -> str:
    return f"{address}?{'&'.join(fields)}" if fields else address


def unsigned(url: str) -> str:
    """What names the file for good: no user, and nothing that changes when a signature is renewed."""
    url = _USER.sub("", url, count=1)
    address, fields = _split_query(url)
    if not any(map(_SIGNATURE.match, fields)):
        return url
    return _join_query(address, list(filter(_HARMLESS.match, fields)))


def signed_like(url: str, model: str) -> str:
    """An unsigned URL with the user and the signature of `model`, which may hold for a whole folder."""
    if url == unsigned(model):
        return model
    if user := _USER.search(model):
        url = url.replace("://", f"://{user[0]}", 1)
    address, own = _split_query(url)
    kept = _split_query(unsigned(model))[1]
    return _join_query(address, own + [field for field in _split_query(model)[1] if field not in kept])


def public(url: str) -> str:
    """A path or URL as it may be shown. A field that we do not know may be a secret, so a digest stands for it."""
    if "://" not in url:
        return url
    links = [_split_query(unsigned(link)) for link in url.split("::")]
    return "::".join(_join_query(address, list(map(_masked, fields))) for address, fields in links)


def _masked(field: str) -> str:
    return field if _HARMLESS.match(field) else hashlib.sha256(field.encode(errors="replace")).hexdigest()[:8]


def without_secrets(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message, which may quote the URL, an option, or a signed URL that it was sent on to."""
    text = re.sub(r"\w+://[^\s'\"]+", lambda match: public(match[0]), text)
    secrets = {form for secret in _secrets([url, options]) for form in (secret, quote(secret, ""), unquote(secret))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return text


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in _HARMLESS_OPTIONS]
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item)
    elif isinstance(value, str) and "://" in value:
        for link in value.split("::"):
            for user in _USER.findall(link):
                yield from re.split("[:@/]", user)
            yield from (field.split("=", 1)[-1] for field in _split_query(link)[1] if not _HARMLESS.match(field))
    elif isinstance(value, str):
        yield from value.split()  # the token of "Bearer TOKEN" may be quoted alone
