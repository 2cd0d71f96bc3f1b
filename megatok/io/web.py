"""Files on a web server. fsspec's reader needs ranges, and starts again when a connection drops."""

import html
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin, urlsplit

from megatok.io import remote
from megatok.io.remote import FOLDER, Listed, RemoteFile, Status, retried, stamp_in
from megatok.secrecy import Url

_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_SKIPPED_AT_ONCE_BYTES = 16 << 20
_LINK = re.compile(r"""<a\s[^>]*?\bhref=["']([^"']+)""", re.IGNORECASE)


class _Busy(ConnectionError):
    def __init__(self, answer: str, response: Any) -> None:
        super().__init__(answer)
        self.response = response  # it may say how long to wait


class HttpFile(RemoteFile):
    """One request streams the file from the place last sought."""

    def __init__(
        self, url: str, known: Status | None, *, start: int = 0, headers: Mapping[str, str] = {}
    ) -> None:
        self._url, self._headers = url, headers
        self._reply: Any = None
        self._reply_position = 0
        super().__init__(known or retried(lambda: self._request(start)))

    def _request(self, start: int) -> Status:
        self._disconnect()
        self._reply = _get(self._url, {**self._headers, "Range": f"bytes={start}-"})
        found = _status_in(self._reply)
        self._reply_position = start if found.has_ranges else 0
        return found

    def _fetch(self, wanted: int) -> bytes:
        try:
            if self._reply is None or self._reply_position != self._position:
                self._check_unchanged(self._request(self._position))
            while (behind := self._position - self._reply_position) > 0:
                if not self._receive(min(behind, _SKIPPED_AT_ONCE_BYTES)):
                    raise ConnectionError("the server sent less than before")
            return self._receive(wanted)
        except BaseException:
            self._disconnect()
            raise

    def _receive(self, wanted: int) -> bytes:
        from urllib3.exceptions import HTTPError

        try:
            content: bytes = self._reply.raw.read(wanted)
        except HTTPError as error:
            raise ConnectionError(f"the answer stalled or broke off ({error})") from None
        if not content and self._status.size is not None:
            raise ConnectionError("the answer broke off")
        self._reply_position += len(content)
        return content

    def _disconnect(self) -> None:
        if self._reply is not None:
            self._reply.close()
        self._reply = None

    def close(self) -> None:
        self._disconnect()
        super().close()


def status(url: str) -> Status:
    """Asked with GET, since a signed URL allows no other method."""
    if Url.of(url).address.endswith("/"):
        return FOLDER
    with retried(lambda: _get(url, {"Range": "bytes=0-0"})) as reply:
        return _status_in(reply)


def listed(folder: str) -> Listed:
    """A web server's folder is a page of links, which tell no sizes."""
    url = Url.of(folder)
    url = url._replace(address=url.address.rstrip("/") + "/")

    def page() -> str:
        with _get(str(url), {}) as reply:
            if not reply.headers.get("Content-Type", "text/html").startswith("text/html"):
                raise NotADirectoryError
            return str(reply.content.decode(errors="replace"))

    here, found = urlsplit(url.shown), Listed()
    for link in _LINK.findall(retried(page)):
        there = urlsplit(urljoin(url.shown, html.unescape(link)))
        is_below = there.hostname == here.hostname and there.path.startswith(here.path)
        if is_below and (name := there.path.removeprefix(here.path).strip("/")):
            found[name] = FOLDER if there.path.endswith("/") else None
    return found


def _get(url: str, headers: Mapping[str, str]) -> Any:
    import fsspec.config
    import requests

    configured = fsspec.config.conf.get(url.partition(":")[0], {}).get("headers", {})
    headers = {**configured, **headers, "Accept-Encoding": "identity"}
    try:
        reply = requests.get(url, headers=headers, stream=True, timeout=remote.STALL_SECONDS)
    except (requests.ConnectionError, requests.Timeout) as error:
        # It quotes the query, also that of a signed URL to which the server has sent us on.
        raise ConnectionError(re.sub(r"\?\S*", "", str(error))) from None
    if reply.ok or reply.status_code == 416:  # an empty file has no byte to give
        return reply
    reply.close()
    answer = f"the server answers {reply.status_code} {reply.reason}"
    if reply.status_code in _RETRIED_STATUSES:
        raise _Busy(answer, reply)
    raise FileNotFoundError(answer) if reply.status_code == 404 else PermissionError(answer)


def _status_in(reply: Any) -> Status:
    stamp = stamp_in(reply.headers)
    if reply.status_code == 416:
        return Status(0, stamp)
    has_ranges = reply.status_code == 206
    size = reply.headers.get("Content-Range" if has_ranges else "Content-Length", "")
    size = size.rpartition("/")[2]
    return Status(int(size) if size.isdigit() else None, stamp, has_ranges)
