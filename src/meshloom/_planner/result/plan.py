"""A plan, as an object, as text, as a page and as JSON."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from meshloom._base.axes import axes_text
from meshloom._base.page import Table, page_html, page_text
from meshloom._base.text import size_text, table_text
from meshloom._compiler.strategy import Strategy, strategy_of
from meshloom._planner.result import account
from meshloom._planner.result.candidate import Candidate, LargeArray, read_candidate
from meshloom._planner.search.layouts import plain
from meshloom._planner.targets.chips import Chip

# A field that a version adds has a default.
_VERSIONS = (1, 2, 3)
_MOST_BYTES = 64 << 20


@dataclass(frozen=True, repr=False)
class Plan:
    """Candidates, best first. It prints as tables, with a picture in a notebook, and `Loop` takes it as `plan=`.

    Attributes:
        target: The devices that it is for, as `meshloom.plan` was told.
        chip: The figures of one of them.
        candidates: The ways to run the step that were compiled.
        considered: How many ways were estimated.
        proposed_layouts: Rules for a model axis, if no layouts were given.
        largest_arrays: Those of the first candidate, if it does not fit.
        notes: What the compiler says of the first candidate, and what the search left out.

    Example:
        ```python
        import jax.numpy as jnp
        import meshloom as ml

        plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
        print(plan)
        ```
    """

    target: str
    chip: Chip
    candidates: list[Candidate]
    considered: int
    proposed_layouts: dict[str, Any] | None
    largest_arrays: list[LargeArray]
    notes: list[str]

    @property
    def best(self) -> Candidate:
        """The fastest candidate that fits.

        Raises:
            ValueError: If none does. It says by how much, and lists the largest arrays.

        Example:
            ```python
            import jax.numpy as jnp
            import meshloom as ml

            plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
            print(plan.best.mesh)
            ```
        """
        if not self.candidates[0].fits:
            raise ValueError(self._shortfall())
        return self.candidates[0]

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain data.

        Returns:
            Its attributes, and the `version` of the format.

        Example:
            ```python
            import jax.numpy as jnp
            import meshloom as ml

            plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
            print(plan.to_dict()["candidates"][0]["peak_bytes"])
            ```
        """
        return {"version": _VERSIONS[-1], **asdict(self)}

    def to_svg(self) -> str:
        """A picture of where each candidate's time and memory go.

        Returns:
            The text of an SVG file.

        Example:
            ```python
            import jax.numpy as jnp
            import meshloom as ml

            plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
            with open("plan.svg", "w", encoding="utf-8") as file:
                file.write(plan.to_svg())
            ```
        """
        return account.picture(self.candidates, self.chip)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` as JSON.

        Args:
            path: The file, which is replaced if it exists.

        Example:
            ```python
            import jax.numpy as jnp
            import meshloom as ml

            plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
            plan.save("plan.json")
            ```
        """
        Path(path).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read what `save` wrote, or what `meshloom plan --json` printed, in this release or an earlier one.

        Args:
            path: A file of at most 64 MiB.

        Returns:
            The plan.

        Raises:
            ValueError: If the file is no plan.

        Example:
            ```python
            import jax.numpy as jnp
            import meshloom as ml

            plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
            plan.save("plan.json")
            assert ml.Plan.load("plan.json") == plan
            ```
        """
        try:
            with Path(path).open("rb") as file:
                text = file.read(_MOST_BYTES + 1)
            if len(text) > _MOST_BYTES:
                raise ValueError(f"it is over the limit of {size_text(_MOST_BYTES)}")
            data = json.loads(text)
            if (version := data.pop("version")) not in _VERSIONS:
                raise ValueError(f"it has version {version}, and this release reads up to {_VERSIONS[-1]}")
            if not data["candidates"]:
                raise ValueError("it has no candidates")
            data["candidates"] = [read_candidate(**entry) for entry in data["candidates"]]
            data["largest_arrays"] = [LargeArray(**plain(entry)) for entry in data["largest_arrays"]]
            return cls(**data | {"chip": Chip(**data["chip"]), "proposed_layouts": plain(data["proposed_layouts"])})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{os.fspath(path)} is not a saved plan: {cause}. Make the plan again.") from None

    def _shortfall(self) -> str:
        nearest = self.candidates[0]
        rows = [(x.name, f"{x.dtype}{list(x.shape)}", size_text(x.device_bytes)) for x in self.largest_arrays]
        accumulating = "" if nearest.microbatches else "microbatches through meshloom.accumulate, "
        peak, excess = size_text(nearest.peak_bytes), size_text(nearest.excess_bytes)
        return (
            f"Nothing fits {self.target}. The nearest, {axes_text(nearest.mesh)} with update "
            f"{nearest.update}, needs {peak} a device, which is {excess} too much."
            f"\n\n{table_text(('largest arrays', 'shape', 'a device'), *rows)}\n\n"
            f"Try more devices, a smaller batch, {accumulating}or jax.checkpoint."
        )

    def _parts(self) -> list[str | Table]:
        parts: list[str | Table] = [
            f"Plan for {self.target}: compiled {len(self.candidates)} of {self.considered} candidates. "
            "Sizes are for one device.",
            account.ranking(self.candidates),
            account.reasons(self.candidates),
            "Peak memory is the compiler's figure. The parts of the time and of the memory are estimates.",
            account.figures(self.chip),
        ]
        if self.proposed_layouts:
            rules = "".join(f"    {pattern!r}: {rule!r},\n" for pattern, rule in self.proposed_layouts.items())
            parts.append(f"Proposed for a model axis:\nlayouts = {{\n{rules}}}")
        if not self.candidates[0].fits:
            parts.append(self._shortfall())
        return [*parts, *self.notes]

    def __repr__(self) -> str:
        return page_text(self._parts())

    def _repr_html_(self) -> str:
        return page_html(self._parts(), self.to_svg())


@strategy_of.register
def _(plan: Plan) -> Strategy:
    return strategy_of(plan.best)
