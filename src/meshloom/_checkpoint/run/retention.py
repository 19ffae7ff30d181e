"""Which steps of a run are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from meshloom._checkpoint.format.finite import FINITE, NAN, SEVERITY
from meshloom._checkpoint.format.manifest import Manifest


@dataclass(frozen=True)
class Summary:
    """What pruning needs to know of a step that is whole."""

    step: int
    loss: float | None = None
    worst: dict[str, str | None] = field(default_factory=dict)
    """By path, for the arrays that are not known to be finite."""

    @classmethod
    def of(cls, step: int, manifest: Manifest) -> "Summary":
        return cls(step, manifest.loss, {e.paths[0]: e.worst for e in manifest.arrays if e.worst != FINITE})

    def is_worse_than(self, earlier: "Summary") -> bool:
        """Leaf by leaf, since a mask or a best loss so far may be infinite all through a healthy run."""
        return any(
            SEVERITY.index(worst or FINITE) > SEVERITY.index(earlier.worst.get(path) or FINITE)
            for path, worst in self.worst.items()
        )


@dataclass(frozen=True)
class Retention:
    last: int | None
    every: int | None
    best: int

    def kept(self, summaries: Sequence[Summary]) -> list[int]:
        """Both are in the run's order, newest first."""
        ranked = sorted((summary for summary in summaries if summary.loss is not None), key=lambda s: s.loss or 0.0)
        chosen = {summary.step for summary in (*summaries[: self.last], *ranked[: self.best])}
        chosen |= {summary.step for summary in summaries if self.every and summary.step % self.every == 0}
        chosen |= {earlier.step for later, earlier in pairwise(summaries) if later.is_worse_than(earlier)}
        if summaries and NAN in summaries[0].worst.values():
            # Any step whose manifest does not say may be the last good one.
            chosen |= {summary.step for summary in summaries if None in summary.worst.values()}
        return [summary.step for summary in summaries if summary.step in chosen]
