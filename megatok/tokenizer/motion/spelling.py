"""How a codebook's tokens are spelled, and in which order they join a vocabulary."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from megatok.checks import whole_number
from megatok.errors import ConfigError, MismatchError

MAX_CODES = 1 << 20
MASK_RATE = 0.15
FRAME_RATE = 5.0  # HumanML3D has 20 poses a second, and its usual VQ-VAEs make a code of every 4
TASK_TOKENS = {"t2m": "<T2M>", "m2t": "<M2T>", "denoise": "<DENOISE>"}
NO_PARTICIPANT = "<PID_NULL>"
RAW_BEGIN, RAW_END, RAW_PAD = "<M_START>", "<M_END>", "<PAD>"
_MASK = "<MOTION_MASK>"
_NAMED_PATTERNS = {"default": "<motion_{}>", "raw": "<M{}>", "motiongpt": "<motion_id_{}>"}


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """The tokens of one codebook. `codes` are numbered through all levels."""

    name: str
    pattern: str
    begin: str
    end: str
    mask: str
    tasks: Mapping[str, str]
    codes: list[str]

    @property
    def in_order(self) -> list[str]:
        """Every token that comes before the participants', in the order of the ids."""
        tasks = self.tasks.values()
        if self.name == "motiongpt":
            return [*self.codes, self.begin, self.end, self.mask, *tasks]
        tokens = [self.begin, self.end, *self.codes, *tasks, self.mask]
        return [RAW_PAD, *tokens] if self.name == "raw" else tokens

    @cached_property
    def any_code(self) -> re.Pattern[str]:
        """Matches what is spelled like a code, whether or not the codebook has that number."""
        before, after = self.pattern.split("{}")
        return re.compile(f"{re.escape(before)}-?[0-9]+{re.escape(after)}")


def spell(name: str, code_count: int, markers: Sequence[str] | None = None) -> Spelling:
    """`name` is default, raw, motiongpt or a pattern. Only a pattern takes `markers`."""
    count = whole_number("codebook_size", code_count, least=1)
    _check_count(count)
    pattern = _NAMED_PATTERNS.get(name) or _checked_pattern(name)
    if markers and name in _NAMED_PATTERNS:
        raise ConfigError(
            f"The spelling {name} has markers of its own. To choose them, give the spelling as a "
            f"pattern: {pattern}"
        )
    before, after = pattern.split("{}")

    def token(filling: object) -> str:
        return f"{before}{filling}{after}"

    tasks = TASK_TOKENS
    if name == "default":
        begin, end, mask = "<MOT_BEGIN>", "<MOT_END>", _MASK
    elif name == "raw":
        begin, end, mask = RAW_BEGIN, RAW_END, _MASK
    elif name == "motiongpt":  # its markers are the three numbers after the codebook
        begin, end, mask = map(token, range(count, count + 3))
    else:
        begin, end, mask = _markers(markers, defaults=[*map(token, ("begin", "end", "mask"))])
        tasks = {task: token(task) for task in TASK_TOKENS}
    codes = list(map(token, range(count)))
    spelling = Spelling(
        name=name, pattern=pattern, begin=begin, end=end, mask=mask, tasks=tasks, codes=codes
    )
    if markers and len(set(spelling.in_order)) < len(spelling.in_order):
        raise ConfigError(
            f"The markers are {list(markers)!r:.80}. Give tokens that differ from one another, "
            f"and from the codes and task tokens of {pattern}."
        )
    return spelling


def sizes_of_levels(
    codebook_size: int | None, levels: int, level_sizes: Iterable[int] | None
) -> tuple[int, ...]:
    """The number of codes on each level, from either way to give them."""
    levels = whole_number("levels", levels, least=1)
    if level_sizes is None:
        size = whole_number("codebook_size", codebook_size, least=1)
        _check_count(size * levels)
        return (size,) * levels
    if not isinstance(level_sizes, Iterable) or not (given := list(level_sizes)):
        raise ConfigError(f"level_sizes is {level_sizes!r:.60}. Give a list such as [1024, 256].")
    if codebook_size is not None or levels not in (1, len(given)):
        raise ConfigError(
            "The level sizes say how many codes and levels there are. Leave out the codebook size "
            "and the number of levels."
        )
    return tuple(whole_number("A level's size", size, least=1) for size in given)


def _check_count(count: int) -> None:
    if count > MAX_CODES:
        raise ConfigError(f"That makes {count:,} motion codes. Give at most {MAX_CODES:,} in all.")


def _checked_pattern(name: str) -> str:
    # Without a border on each side, the numbers in ordinary text would become codes.
    if not isinstance(name, str) or name.count("{}") != 1 or not re.search(r"\D\{\}\D", name):
        raise ConfigError(
            f"Unknown motion spelling {name!r:.60}. Give default, raw, motiongpt, or a pattern "
            "such as <audio_{}>: one {} for the number, with text but no digit on each side."
        )
    return name


def _markers(given: Sequence[str] | None, *, defaults: list[str]) -> list[str]:
    if not given:
        return defaults
    if isinstance(given, str) or len(given) not in (2, 3):
        raise ConfigError(
            f"The markers are {given!r:.60}. Give two or three tokens: for the beginning of a "
            "span, for its end, and perhaps for a hidden code."
        )
    return [*given, *defaults[len(given) :]]


def check_motiongpt_size(count: int, holds: Callable[[str], bool]) -> None:
    """Its markers are its last numbers, so under a wrong size other tokens would pass for them."""
    first, last, beyond = map(_NAMED_PATTERNS["motiongpt"].format, (0, count + 2, count + 3))
    if holds(first) and (holds(beyond) or not holds(last)):
        raise MismatchError(
            f"This vocabulary has MotionGPT's tokens, but they do not end with {last}, as they "
            f"would with {count} codes. Give the codebook size that it was made with."
        )


def participant_token(participant: str | int | None) -> str:
    return NO_PARTICIPANT if participant is None else f"<PID_{participant}>"


def participant_tokens(participants: Iterable[str | int] | None) -> list[str]:
    """The token for nobody, then one for each participant. None at all if there are none."""
    if isinstance(participants, str):
        raise ConfigError(f"The participants are the one string {participants!r}. Give a list.")
    tokens = [] if participants is None else list(map(participant_token, participants))
    if NO_PARTICIPANT in tokens or participant_token("") in tokens:
        raise ConfigError(
            f"A participant is empty, None or named NULL, but {NO_PARTICIPANT} already stands for "
            "a missing one. Rename it or leave it out."
        )
    for token, count in Counter(tokens).items():
        if count > 1:
            raise ConfigError(f"{count} participants would share {token}. List each one once.")
    return [NO_PARTICIPANT, *tokens] if tokens else []
