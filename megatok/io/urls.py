"""Telling paths from URLs, and naming them."""

import hashlib
import os
import re
from urllib.parse import parse_qsl

from megatok.errors import FileError, first_line
from megatok.secrecy import WEB_SCHEMES, Url

_HALVED_SLASHES = re.compile(r"[a-z][a-z0-9+.-]+:/(?!/)")
_LOCAL_SCHEME = re.compile(r"\A(file|local)://")
# The parameters that S3, CloudFront, GCS and Azure renew with each signature of the same file.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|(awsaccesskey|googleaccess|key-pair-)id|expires|policy|sig(nature)?"
    r"|(access_)?token|s[eprtv]|spr|sk[a-z]+|download",
    re.IGNORECASE,
)


def is_remote(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.partition("://")[0].lower() in WEB_SCHEMES and is_remote(location)


def normalized(given: str | os.PathLike[str]) -> str:
    """A user's path or URL, with `~` expanded and without `file://`."""
    location = os.fspath(given)
    if _HALVED_SLASHES.match(location):
        raise FileError(
            f"{without_secrets(location.replace(':/', '://', 1))} has lost a slash after its "
            "scheme, as URLs do in a Path. Give it whole, as a string."
        )
    url = Url.of(location)
    if url.is_all_secret:
        raise FileError(
            f"Cannot tell the password from the host in the {url.shown} URL. Write a space or any "
            "of / ? # [ ] in it with a percent-escape, as in %2F for /."
        )
    return os.path.expanduser(location if url.inner else _LOCAL_SCHEME.sub("", location))  # noqa: PTH111


def without_secrets(location: str) -> str:
    """Without the login or the query that a URL may hold."""
    return Url.of(location).shown if is_remote(location) else location


def public_name(location: str) -> str:
    """As `without_secrets`, with a digest of the query where that may choose the file."""
    if "?" not in location:
        return without_secrets(location)
    url = Url.of(location)
    parameters = parse_qsl(url.query.partition("#")[0][1:], keep_blank_values=True)
    if choosing := sorted(each for each in parameters if not _SIGNING.fullmatch(each[0])):
        return f"{url.shown}#{hashlib.sha256(ascii(choosing).encode()).hexdigest()[:12]}"
    return url.shown


def cause_of(error: Exception, location: str) -> str:
    """A library's error as a sentence. It may quote any piece of the URL that it was given."""
    message = str(error)
    for secret in Url.of(location).secrets:
        message = re.sub(r"\?\S+", "", message.replace(secret, ""))
    return first_line(Exception(message or type(error).__name__))
