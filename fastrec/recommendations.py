"""What `recommend` returns."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from fastrec.data import Id


@dataclass(frozen=True)
class Recommendations:
    """One entry for each session asked about."""

    items: list[list[Id]]  # best first
    scores: list[list[float]]
    unknown: list[int]  # events skipped because the model does not know their item
    popular: list[bool]  # the session had no known item, so it got the most popular ones
    sessions: list[Any] = field(compare=False)  # their ids, or their places in the request

    def to_table(self) -> dict[str, list[Any]]:
        """Columns with a row for each listed item, as pandas, Polars and Arrow take them."""

        def repeated(values: list[Any]) -> list[Any]:
            pairs = zip(values, self.items, strict=True)
            return list(chain.from_iterable([value] * len(items) for value, items in pairs))

        return {
            "session": repeated(self.sessions),
            "rank": list(chain.from_iterable(range(1, len(items) + 1) for items in self.items)),
            "item": list(chain.from_iterable(self.items)),
            "score": list(chain.from_iterable(self.scores)),
            "popular": repeated(self.popular),
        }

    def to_pandas(self) -> Any:
        """`to_table()` as a `pandas.DataFrame`."""
        import pandas

        return pandas.DataFrame(self.to_table())
