"""Defines the sweep spec, and lists the points that it describes."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from qpipe.cache.keys import digest
from qpipe.errors import Invalid, UsageError, suggest
from qpipe.pipeline import project
from qpipe.pipeline.project import Project
from qpipe.report.metrics import METRICS
from qpipe.report.views import terminal
from qpipe.spec import merging
from qpipe.spec.fields import Arguments, ExistingFile, Lower, Section
from qpipe.spec.sections import FileName, FormatVersion
from qpipe.spec.tree import Node
from qpipe.spec.validate import UnknownKeyError, validate
from qpipe.sweep.results import Direction

MAX_POINTS = 10_000


class Search(Section):
    """Says which points to build."""

    kind: Annotated[Literal["grid", "random", "tpe"], Lower] = "grid"
    """`tpe` learns from the trials so far, and needs the `optuna` extra."""
    trials: Annotated[int, Field(gt=0, le=MAX_POINTS)] = 20
    """`random` and `tpe` build this many points."""
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    """This seeds `random` and `tpe`."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, data: Any) -> Any:
        return {"kind": data} if isinstance(data, str) else data


class SweepSpec(Section):
    """Describes variants of one spec."""

    qpipe: FormatVersion
    """This is the version of the format."""
    name: FileName | None = None
    """It defaults to the stem of the file."""
    base: ExistingFile
    """Every trial starts from this spec."""
    axes: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], Field(min_length=1)]
    """Each axis is a dotted path of the spec, with the values to try for it."""
    exclude: list[Arguments] = []
    """A point is left out if it has all the values of one of these maps."""
    search: Search = Search()
    objectives: dict[str, Annotated[Direction, Lower]] = {"sqnr_db": "max", "pte_bytes": "min"}
    """Each objective is a metric of the report, with `max` or `min`. The plot shows the first two. If any point is
    standalone, the default has `flash_bytes` in place of `pte_bytes`."""
    timeout: PositiveFloat | None = None
    """A trial is stopped after this many seconds of work."""

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        if not self.objectives:
            raise Invalid("there has to be an objective", "for example, {top1: max}", ("objectives",))
        for name in self.objectives:
            if name not in METRICS:
                raise Invalid(f'unknown metric "{name}"', suggest(name, METRICS), ("objectives", name))
        for index, rule in enumerate(self.exclude):
            for axis, value in rule.items():
                if axis not in self.axes:
                    raise Invalid(f'"{axis}" is not an axis', suggest(axis, self.axes), ("exclude", index, axis))
                if not any(_matches(option, value) for option in self.axes[axis]):
                    raise Invalid(
                        f'the axis {axis} has no "{value}"', suggest(value, self.axes[axis]), ("exclude", index, axis)
                    )
        return self


def _matches(value: Any, excluded: Any) -> bool:
    options = [excluded, *(excluded if isinstance(excluded, list) else ())]
    return any(str(value).lower() == str(option).lower() for option in options)


@dataclass(frozen=True)
class Point:
    number: int
    """This is the point's place in the whole grid, whichever search or shard builds it."""
    params: dict[str, Any]
    project: Project | None
    why_invalid: str | None = None


@dataclass(frozen=True)
class Space:
    path: Path
    spec: SweepSpec
    tree: Node
    base: Node
    _trees: dict[tuple[int, ...], Node] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.spec.name or self.path.stem

    @property
    def size(self) -> int:
        return math.prod(map(len, self.spec.axes.values()))

    @property
    def digest(self) -> str:
        """Tells shards of one sweep from those of another."""
        return digest(
            self.spec.model_dump(mode="json", exclude={"base", "timeout"})
            | {"order": list(self.spec.axes), "base": self.base.plain()}
        )

    def number(self, choices: list[int]) -> int:
        number = 0
        for choice, values in zip(choices, self.spec.axes.values(), strict=True):
            number = number * len(values) + choice
        return number

    def point(self, number: int) -> Point | None:
        """Returns None for an excluded point. A mistyped axis raises, since no value could make it right."""
        choices, rest = list[int](), number
        for values in reversed(self.spec.axes.values()):
            rest, choice = divmod(rest, len(values))
            choices.insert(0, choice)
        chosen = {axis: values[at] for (axis, values), at in zip(self.spec.axes.items(), choices, strict=True)}
        params = json.loads(json.dumps(chosen))  # plain values, without their places in the spec
        if any(rule and all(_matches(params[axis], rule[axis]) for axis in rule) for rule in self.spec.exclude):
            return None
        tree = self._with_choices(tuple(choices))
        try:
            return Point(number, params, project.from_tree(self.spec.base, tree))
        except UnknownKeyError:
            raise
        except UsageError as error:
            if error.key and not self._is_swept(error.key) and self._base_fails_alike(error):
                raise
            return Point(number, params, None, error.message)

    def _with_choices(self, choices: tuple[int, ...]) -> Node:
        """Sets the first few axes in the base spec. It keeps the partial trees, which neighbouring points share."""
        if not choices:
            return self.base
        if (first := choices[:-1]) not in self._trees:
            self._trees[first] = self._with_choices(first)
        values = self.tree.value["axes"].value[axis := list(self.spec.axes)[len(first)]]
        chosen = replace(values.value[choices[-1]], key_location=values.key_location)
        return merging.assign(self._trees[first], axis, chosen)

    def _is_swept(self, key: tuple[str | int, ...]) -> bool:
        """Tells whether an axis could have caused an error at a key. The target affects all but four sections."""
        return key[0] not in ("model", "data", "qpipe", "checks") or any(
            axis.partition(".")[0] == key[0] for axis in self.spec.axes
        )

    def _base_fails_alike(self, error: UsageError) -> bool:
        try:
            project.from_tree(self.spec.base, self.base)
        except UsageError as own:
            return own.message == error.message
        return False

    def shuffled(self) -> Iterator[Point]:
        """Yields valid points in a seeded order, without listing a grid that may be huge."""
        generator, seen = random.Random(self.spec.search.seed), set[int]()
        while len(seen) < min(self.size, 10 * MAX_POINTS):
            if (number := generator.randrange(self.size)) not in seen:
                seen.add(number)
                if (point := self.point(number)) and point.project:
                    yield point

    def points(self) -> list[Point]:
        """Lists the points of a grid or a random search, so that all are validated before any is built."""
        if self.spec.search.kind == "grid":
            return list(filter(None, map(self.point, range(self.size))))
        return list(itertools.islice(self.shuffled(), self.spec.search.trials))

    def describe(self) -> str:
        points = self.points()
        invalid = sum(point.project is None for point in points)
        valid = f"a sweep of {terminal.plural(len(points) - invalid, 'trial')}"
        return f"{valid}, and {invalid} invalid" if invalid else valid


def load(path: Path) -> Space:
    tree = merging.read_map(path)
    spec = validate(SweepSpec, tree)
    space = Space(path, spec, tree, merging.load(spec.base))
    if spec.search.kind == "grid" and space.size > MAX_POINTS:
        hint = "use fewer values, or search: {kind: random, trials: 100}"
        message = f"the grid has {space.size:,} points, and the limit is {MAX_POINTS:,}"
        raise UsageError(message, hint=hint, location=tree.value["axes"].key_location)
    return space
