"""Which parts of a URL may be secret. They reach no error, no log and no file."""

import logging
import re
from typing import NamedTuple
from urllib.parse import urlsplit

WEB_SCHEMES = ("http", "https")
# In these, what stands before an @ is a container or a repository, and no login.
_SCHEMES_WITH_AT = ("abfs", "abfss", "adl", "az", "hf", "oci", "wasb", "wasbs")
_ARCHIVE_SCHEMES = ("zip", "tar", "libarchive", "reference")
_WEB_QUERY = re.compile(r"\?|#\w+=")
_STORE_QUERY = re.compile(r"\?[\w.-]+=")  # any other ? is a wildcard
_URL_IN_TEXT = re.compile(
    r"""(?<![\w+.-]) ([a-z][a-z0-9+.-]+) : (//?)
        ( (?: [^\s/:]* : [^\n/@]{0,99} @ )?  # a password may hold a space
          \S* [^\s.,:;'")\]] )""",
    re.IGNORECASE | re.VERBOSE,
)


class Url(NamedTuple):
    """Joined, the fields spell the URL again. A local path is all `address`."""

    scheme: str
    """As in `s3://` or `simplecache::s3://`."""
    login: str
    """With its @."""
    address: str
    """The host and the path."""
    query: str = ""
    inner: str = ""
    """For a file in an archive, `::` and the archive's URL."""

    @classmethod
    def of(cls, location: str) -> "Url":
        scheme, slashes, rest = location.partition("://")
        if not slashes:
            return cls("", "", location)
        url = cls(scheme + slashes, "", rest)
        if url.protocol in _ARCHIVE_SCHEMES:
            address, colons, archive = rest.partition("::")
            return url._replace(address=address, inner=colons + archive)
        host = _host_in(rest) if "@" in rest else ""
        if host is None:  # nothing tells where the password ends
            return url._replace(login=rest, address="")
        login = host[: host.rfind("@") + 1]
        if url.protocol in _SCHEMES_WITH_AT and ":" not in login:
            login = ""
        rest = rest.removeprefix(login)
        query = (_WEB_QUERY if url.protocol in WEB_SCHEMES else _STORE_QUERY).search(rest)
        end = query.start() if query else len(rest)
        return cls(url.scheme, login, rest[:end], rest[end:])

    def __str__(self) -> str:
        return "".join(self)

    @property
    def protocol(self) -> str:
        return self.scheme.removesuffix("://").rpartition("::")[2].lower()

    @property
    def is_all_secret(self) -> bool:
        own = bool(self.login) and not self.address
        return own or (bool(self.inner) and Url.of(self.inner[2:]).is_all_secret)

    @property
    def shown(self) -> str:
        return self.scheme + self.address + (self.inner and f"::{Url.of(self.inner[2:]).shown}")

    @property
    def secrets(self) -> list[str]:
        own = [secret for secret in (self.login, self.query) if secret]
        return own + (Url.of(self.inner[2:]).secrets if self.inner else [])


def _host_in(rest: str) -> str | None:
    """With its login. None if a sign in a password has cut it short."""
    try:
        parts = urlsplit(f"//{rest}")
        is_whole = parts.port is not None or not parts.netloc.endswith((":", "@"))
    except ValueError:
        return None
    return parts.netloc if is_whole and " " not in parts.netloc else None


def hide_secrets(message: str) -> str:
    """Also in a URL that pathlib has left with one slash."""

    def shown(found: re.Match[str]) -> str:
        scheme, slashes, rest = found.groups()
        return Url.of(f"{scheme}://{rest}").shown.replace("//", slashes, 1)

    return _URL_IN_TEXT.sub(shown, message)


def _hide_in_log(record: logging.LogRecord) -> bool:
    record.msg, record.args = hide_secrets(record.getMessage()), ()
    return True


logging.getLogger("megatok").addFilter(_hide_in_log)
