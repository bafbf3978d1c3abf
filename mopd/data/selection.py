"""Picks a domain's rows out of a mixed file."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from mopd.config import as_text
from mopd.data.row import dig

VALUES_SHOWN = 20
REMEMBERED = 4096  # combinations of values, for which `Selections` knows its answer


class Selection:
    def __init__(self, wanted: Mapping[str, Sequence[str]], optional: bool = False) -> None:
        """If the filter is `optional`, it is skipped for a file in which no row has any of its fields."""
        self.wanted, self._optional = wanted, optional
        self._present: dict[str, set[str]] = {path: set() for path in wanted}
        self._columns: list[str] = []
        self._applied = False

    def keeps(self, fields: dict[str, Any]) -> bool:
        self._columns = self._columns or list(fields)
        kept = True
        for path, values in self.wanted.items():
            if (value := dig(fields, path)) is None:
                kept = False
                continue
            self._applied, text = True, as_text(value)
            if len(self._present[path]) <= VALUES_SHOWN:
                self._present[path].add(text[:80])
            kept = kept and text in values
        return kept

    def does_not_apply(self) -> bool:
        """Whether the file that was just read should be read again with no filter."""
        applied, self._applied = self._applied, False
        return bool(self.wanted) and self._optional and not applied

    def explain(self) -> str:
        """Explains why no row passed the filter. Returns an empty string if the file had no rows."""
        if not self._columns:
            return ""
        parts = []
        for path, present in self._present.items():
            values = ", ".join(sorted(present)[:VALUES_SHOWN]) + (" and more" if len(present) > VALUES_SHOWN else "")
            found = f"its values are: {values}" if present else f"no row has it; rows have: {', '.join(self._columns)}"
            parts.append(f"`{path}` = {' or '.join(self.wanted[path])} ({found})")
        return f"no row passes the filter {' and '.join(parts)}"


class Selections(Selection):
    """Keeps the rows of one file that any of several selections keeps, and notes which of them take each."""

    def __init__(self, members: Sequence[Selection]) -> None:
        super().__init__({path: () for member in members for path in member.wanted})
        self._members, self._known = members, dict[tuple[str | None, ...], list[int]]()
        self.takers = deque[list[int]]()  # for each row that was kept, in order

    def keeps(self, fields: dict[str, Any]) -> bool:
        values = tuple([None if (value := dig(fields, path)) is None else as_text(value) for path in self.wanted])
        if (takers := self._known.get(values)) is None:
            takers = [index for index, member in enumerate(self._members) if member.keeps(fields)]
            if len(self._known) < REMEMBERED:
                self._known[values] = takers
        if takers:
            self.takers.append(takers)
        return bool(takers)
