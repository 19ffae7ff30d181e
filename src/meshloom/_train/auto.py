"""`--mesh auto`: plan the run, or go on with the plan that its checkpoint has."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jax

from meshloom._planner.plan import plan
from meshloom._planner.result.candidate import Candidate, read_candidate
from meshloom._train.settings import Settings


def choose_plan(
    job: tuple[Any, Any, Any], settings: Settings, earlier: Any, say: Callable[[str], None]
) -> tuple[Candidate, dict[str, Any]]:
    """The way to run `(step, state, batch)`, and the record of it that a later run takes as `earlier`."""
    fixed = {name: value for name, value in settings.given().items() if name in ("update", "microbatches")}
    devices = [jax.devices()[0].device_kind, jax.device_count(), jax.process_count()]
    made_for = {"devices": devices, "rows": [settings.batch, settings.context], "precision": settings.precision} | fixed
    if isinstance(earlier, dict) and earlier.get("made for") == made_for:
        # Measured again, the devices might rank two close ways otherwise, and the run would not repeat bit for bit.
        best, verb = read_candidate(**earlier["candidate"]), "Keeping the plan"
    else:
        say("Planning the run" + " again, for other devices or settings" * bool(earlier))
        best, verb = plan(*job, compiles=1, **fixed).best, "Planned"
    choices = [f"update {best.update}", *[f"{best.microbatches} microbatches"] * ((best.microbatches or 1) > 1)]
    choices += [f"recompute {best.recompute}"] * bool(best.recompute)
    choices += ["the optimizer's state on the host"] * bool(best.host_bytes)
    say(f"{verb}: {', '.join(choices)}, about {best.estimated_step_seconds * 1e3:,.1f} ms a step")
    return best, {"made for": made_for, "candidate": asdict(replace(best, collectives=None))}
