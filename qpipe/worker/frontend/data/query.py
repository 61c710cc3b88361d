"""Tells a reader which samples are wanted, and records what it took."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import yaml

from qpipe import limits
from qpipe.errors import Key, UsageError, listing, suggest
from qpipe.facts import Port
from qpipe.facts.model import Reading
from qpipe.spec.sections import DataSpec
from qpipe.worker.frontend.data import selection

T = TypeVar("T")
LABEL_NAMES = ("label", "labels", "class", "target", "targets", "y")
_CANDIDATES = 10_000
"""A smaller `limit` chooses from this many of an array's samples, which is enough to meet its rare classes."""


@dataclass
class Query:
    data: DataSpec
    ports: list[Port]
    key: Key
    """The spec has the data at this key. For `qpipe run`, it is just `data`."""
    has_state: bool = False
    labels_are_outside: bool = False
    """The labels come from class folders or from a file of their own, rather than from each file of samples."""
    kind: str | None = None
    columns: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    skipped: int = 0
    sequences: int = 0
    sample_rate: int | None = None
    _first_source: str = ""

    @property
    def labels(self) -> str | None:
        """Names the column or array that holds the labels."""
        return None if self.labels_are_outside or self.data.labels is None else str(self.data.labels)

    @property
    def wanted(self) -> list[str]:
        """Gives the spec's `columns`, unless they are those of a file of labels."""
        return [] if isinstance(self.data.labels, Path) else self.data.columns

    @property
    def origin(self) -> str:
        return self.data.path.name if self.data.path else str(self.data.source or "the random data")

    @property
    def may_skip(self) -> bool:
        """Tells whether a file or an item can be left out without breaking a sequence."""
        return not self.has_state or self.data.sequences or self.kind == "sounds"

    def require_room(self, count: int) -> None:
        """Refuses data that has too many samples before they are read, if all are to be taken."""
        if count > 1 and (not self.data.limit or self.data.random):
            limits.SAMPLES.require(count, f"{self.origin} has")
            size = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in self.ports if not x.varies)
            limits.SAMPLE_BYTES.require(count * size, f"{self.origin} has")

    def in_order(self, count: int) -> Sequence[int]:
        """Chooses which samples to read from a sequence of this length."""
        self.require_room(count)
        # One more sample shows that a sequence goes on, and so has no label yet.
        return range(min(count, (self.data.limit or count) + 1))

    def candidates(self, count: int) -> Sequence[int]:
        """Chooses which of `count` samples, or whole sequences, to read."""
        self.require_room(count)
        return selection.spread(count, max(self.data.limit, _CANDIDATES)) if self.data.limit else range(count)

    def reading(self) -> Reading:
        labels = self.data.labels.name if isinstance(self.data.labels, Path) else self.data.labels
        return Reading(
            kind=self.kind,
            columns=self.columns,
            labels=labels,
            classes=self.classes,
            skipped=self.skipped,
            sequences=self.sequences,
            sample_rate=self.sample_rate,
        )

    def how_to_say(self, name: str, value: object) -> str:
        """Writes a setting of this data as the user would."""
        if len(self.key) < 2:
            return f"--{name} {','.join(value)}" if isinstance(value, list) else f"--{'' if value else 'no-'}{name}"
        origin = {"path": self.data.path.name} if self.data.path else {"source": str(self.data.source)}
        settings = origin | ({"labels": self.reading().labels} if self.data.labels else {}) | {name: value}
        flow = yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, allow_unicode=True, width=1 << 20)
        return f"data: {{{self.key[-1]}: {flow.strip()}}}"

    def took(self, names: Sequence[str], where: str) -> None:
        """Records which columns were read, and refuses files that are read by position but disagree on the order."""
        if not self._first_source:
            self.columns, self._first_source = list(names), where
        elif not self.wanted and [name.casefold() for name in names] != [name.casefold() for name in self.columns]:
            raise UsageError(
                f"{where} has [{listing(names)}], and {self._first_source} has [{listing(self.columns)}]",
                hint=f"name them in the model's order, as in {self.how_to_say('columns', self.columns[:32])}",
            )

    def pick(self, found: Mapping[str, T], where: str) -> tuple[list[T], T | None]:
        """Picks one of the named arrays for each input, and one for the labels."""
        label = _named(self.labels, found) if self.labels else None
        if self.labels and label is None:
            raise UsageError(
                f'{where} has no "{self.labels}" to take the labels from', hint=suggest(self.labels, found)
            )
        names = [_named(name, found) for name in self.wanted or [port.name for port in self.ports]]
        if self.wanted and None in names:
            missing = self.wanted[names.index(None)]
            raise UsageError(f'{where} has no "{missing}"', hint=suggest(missing, found), key=(*self.key, "columns"))
        chosen = [name for name in names if name is not None]
        if None in names:
            chosen = _in_order([name for name in found if name != label], names)
        if len(set(chosen)) != len(self.ports) or label in chosen:
            example = [name for name in found if name != label][: len(self.ports)]
            raise UsageError(
                f"{where} holds [{listing(found)}], and the model takes [{listing(x.name for x in self.ports)}]",
                hint=f"give one for each input, or name those to take, as in {self.how_to_say('columns', example)}",
            )
        if len(chosen) > 1 or not self.columns:
            self.took(list(map(str, chosen)), where)
        return [found[name] for name in chosen], None if label is None else found[label]


def _named(name: str, found: Mapping[str, object]) -> str | None:
    """Finds a name as it is written, or else its only match in another letter case."""
    if name in found:
        return name
    alike = [other for other in found if str(other).casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def _in_order(rest: list[str], matched: list[str | None]) -> list[str]:
    """Assigns arrays to inputs by position, or none if in doubt. `matched` has each input's array of that name."""
    # Labels at either end are left out, so that one file can serve for calibration too.
    for end in (-1, 0):
        if len(rest) > len(matched) and str(rest[end]).lower() in LABEL_NAMES and rest[end] not in matched:
            rest.pop(end)
    fits = len(rest) == len(matched) and all(own in (None, name) for own, name in zip(matched, rest, strict=True))
    return rest if fits else []
