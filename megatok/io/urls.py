"""What is a URL, and which part of it may be shown."""

import re

_URL_SECRETS = re.compile(r"(?<=://)[^/@]*:[^/@]*@|\?.*")


def is_remote(location: str) -> bool:
    return "://" in location


def without_secrets(location: str) -> str:
    """Without the password or signature that a URL may hold."""
    return _URL_SECRETS.sub("", location) if is_remote(location) else location


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))
