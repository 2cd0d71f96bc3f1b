"""What has become of a folder's inputs since it was planned, and which of its parts can stay."""

import logging
from collections.abc import Sequence

from megatok.data.reading.input_files import InputFile
from megatok.data.run.folders.earlier import Earlier, first_name
from megatok.data.run.folders.groups import Group, Key
from megatok.data.run.request import Request
from megatok.errors import FileError, MismatchError
from megatok.io import storage

logger = logging.getLogger("megatok")


def kept_groups(
    groups: Sequence[Group], current: dict[Key, InputFile], earlier: Earlier, request: Request
) -> list[Group]:
    """Raises if the user has to say what is to become of the others."""
    kept, changes = [], []
    for group in groups:
        finished = [part.name in earlier.finished for part in group.parts]
        is_indexed = earlier.is_indexed(group.parts[0].name)
        stays_unnamed = request.append and (is_indexed or all(finished))
        removed = [key.name for key in group.keys if key not in current and not stays_unnamed]
        changed = [] if removed else _changed_files(group, current, earlier)
        if not removed and not changed:
            kept.append(group)
        elif is_indexed or (any(finished) and request.shard):  # shards must see the same inputs
            changes += [f"{name} is no longer among the inputs" for name in removed]
            changes += [f"{name} has changed" for name in changed]
        elif any(finished):
            # No dataset has held it yet, so a bad file may be mended or deleted. One that is only
            # not named suggests that this is another corpus.
            changes += [
                f"{name} is no longer among the inputs" for name in removed if _is_there(name)
            ]
    staying = {first_name(part.name) for group in kept for part in group.parts}
    dropped = sorted(name for name in earlier.indexed if first_name(name) not in staying)
    if dropped and groups and not changes:
        changes = [f"the input of {dropped[0]} has left its plan"]
    if changes:
        _refuse_or_follow(changes, dropped, earlier, request)
    return kept


def _changed_files(group: Group, current: dict[Key, InputFile], earlier: Earlier) -> list[str]:
    # Lines span ranges, and only a run's end shows that no edit came between two of them.
    is_settled = len(group.parts) == 1 or earlier.is_indexed(group.parts[0].name)
    changed = []
    for key in filter(current.__contains__, group.keys):
        file, then = current[key], group.inputs_of(key)[0]
        if (file.size, file.stamp) == (then.bytes, then.stamp):
            continue
        # A copy, a chmod or a touch changes the stamp too. Reading is much cheaper than encoding.
        if file.size != then.bytes or not is_settled or not group.holds(key, file, earlier):
            changed.append(key.name)
    return changed


def _is_there(location: str) -> bool:
    try:
        return storage.exists(location)
    except FileError:  # as when the URL needs the secrets that were not stored
        return True


def _refuse_or_follow(
    changes: Sequence[str], dropped: Sequence[str], earlier: Earlier, request: Request
) -> None:
    more = f" (and {len(changes) - 1:,} more)" if len(changes) > 1 else ""
    found = f"Since {earlier.folder.location} was written, {changes[0]}{more}."
    if request.append:
        raise MismatchError(
            f"{found} With --append, a file with new documents needs a new name, and the inputs "
            "of an unfinished run must be named again."
        )
    if not request.follow_changes:
        raise MismatchError(
            f"{found} Put the inputs back, or add --follow-changes to make the folder hold them as "
            "they are now. To add inputs without naming the earlier ones, use --append."
        )
    logger.warning("%s", found)
    if dropped:
        logger.warning(
            "%d finished part(s), such as %s, leave the dataset. Their files stay, since a "
            "training job may be reading them; when none is, run 'megatok clean'.",
            len(dropped),
            dropped[0],
        )
