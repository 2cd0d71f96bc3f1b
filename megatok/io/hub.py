"""Files under hf://, read over the web at one commit.

fsspec would list a file's folder each time that it opens one, and the Hub rations listings.
"""

import io
from typing import BinaryIO

from megatok.io.remote import Status, retried
from megatok.io.stores import file_system
from megatok.io.web import HttpFile


class Commits:
    """Each repository's commit, as it was when it was first asked for."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, str], str | None] = {}

    def pinned_url(self, location: str) -> str | None:
        """None for anything but a file in a repository."""
        if not location.startswith("hf://") or location.startswith("hf://buckets/"):
            return None
        from huggingface_hub import HfApi, hf_hub_url

        system, path = file_system(location)
        file = system.resolve_path(path)
        repo = (file.repo_id, file.repo_type, file.revision)
        where = {"repo_id": file.repo_id, "repo_type": file.repo_type}
        if repo not in self._known:
            api = HfApi(system.endpoint, token=system.token)
            self._known[repo] = retried(lambda: api.repo_info(**where, revision=file.revision)).sha
        return hf_hub_url(
            **where,
            filename=file.path_in_repo,
            revision=self._known[repo],
            endpoint=system.endpoint,
        )


def open_pinned(url: str, size: int | None) -> BinaryIO:
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers(token=file_system("hf://")[0].token)
    return io.BufferedReader(HttpFile(url, Status(size, ""), headers=headers))
