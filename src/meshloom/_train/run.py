"""One start of a run: resume, take steps, score, save, and stop when told to."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from meshloom import _cluster
from meshloom._checkpoint.io.parallel import together
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.run.manager import CheckpointManager
from meshloom._checkpoint.run.runs import TRAINING_SUBFOLDER
from meshloom._checkpoint.run.stopping import StopRequests
from meshloom._checkpoint.run.writer import Writer, open_writer
from meshloom._cluster.cpu_settings import heap_end, release_freed_memory
from meshloom._cluster.recovery.attempt import can_restart
from meshloom._compiler.backends import backend_of
from meshloom._layout.mesh import Mesh
from meshloom._train import folder, migration
from meshloom._train.display import Display
from meshloom._train.optimizers import rate_at
from meshloom._train.plot import can_draw
from meshloom._train.records import Records, summary_writer_class
from meshloom._train.settings import Settings, parse_steps
from meshloom._train.trainer import Trainer

Callback = Callable[[dict[str, Any]], object]

# Steps go to the devices in bursts, between which the bar moves and a signal is heard.
_BURST_SECONDS, _LONGEST_BURST = 0.5, 64
_NOTABLE_BYTES = 2**27
_EPOCHS, _STEPS_OF_A_NEW_MODEL = 3, 600


def finished(settings: Settings, mesh: Mesh, callback: Callback | None = None) -> "Session":
    """Train until the last step, or until a signal or the callback stops it."""
    try:
        with ExitStack() as stack:
            session = Session(settings, mesh, callback, stack)
            session.finish()
            return session
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            f"a device ran out of memory ({str(error).splitlines()[0]}); "
            "raise --microbatches, lower --batch or --context, or use more devices"
        ) from error


class Session:
    def __init__(self, settings: Settings, mesh: Mesh, callback: Callback | None, stack: ExitStack) -> None:
        self.leader, self._callback = jax.process_index() == 0, callback
        self.display = Display(leader=self.leader)
        if settings.out is None and can_restart():
            settings = replace(settings, out=folder.folder_of_job(settings.model))
        self.earlier = earlier = migration.upgraded(folder.read_earlier(settings.out))
        changes: list[str] = []
        if earlier.notes:
            settings, changes = folder.resumed(settings, earlier.notes["settings"])
        else:
            settings = folder.restarted(settings)
        settings.check_together()
        if settings.mesh is None and settings.model is not None and backend_of().is_host and jax.process_count() == 1:
            mesh = Mesh("data:1")  # One CPU device uses every core. More would each gather the weights.
        if settings.tensorboard:
            summary_writer_class()  # Missing, it is reported before any work.
        with _cluster.compiling():  # A download or a long text is no stall.
            self.trainer = trainer = Trainer(settings, mesh, earlier, stack, self.display.say)
        self.settings = settings = trainer.settings
        self.mesh, feed = trainer.loop.mesh, trainer.feed
        self.fingerprint = f"{feed.description} (fingerprint {feed.fingerprint[:16]})"
        of_machine = ("data", "eval", "reward", "objective", "model", "tokenizer", "chat_template")
        facts = {name: x for name, x in folder.kept_settings(settings).items() if name not in of_machine}
        _cluster.agree("the training run", facts | {"the text": self.fingerprint, "--check": settings.check})
        notes = [*trainer.notes, *self._check_data()]

        self.step, self.loss = 0, math.nan
        self._saved: int | None = 0
        """The step that is on disk, unless the run has resumed from memory."""
        self.speed: float | None = None
        self.rows: list[dict[str, Any]] = []
        """The metrics of this start, if there is no file of them."""
        self._held_out: dict[str, float] | None = None
        self._is_told_to_stop, self._heap = False, 0
        self.writer: Writer | None = None
        self.records: Records | None = None
        self.checkpoints: CheckpointManager | None = None
        if settings.out is None and settings.model is not None:
            self.settings = settings = replace(settings, out=folder.new_folder(settings.model))
        if (out := settings.out) is not None:
            together("the claim to --out", lambda: self._claim(out, stack))
            self.checkpoints = CheckpointManager(out / TRAINING_SUBFOLDER, keep=settings.keep or 3)
            with self.display.warnings_as_notes():
                notes += self._resume(self.checkpoints)
        self.first_step = self.step
        self._choose_length()
        if out is not None:
            together("the run's files", lambda: self._open_files(out, stack))
            notes += [] if can_draw() else ["There will be no loss.svg: pip install matplotlib"]
        self._introduce(notes, changes)

    def _check_data(self) -> list[str]:
        earlier, trainer = self.earlier, self.trainer
        if earlier.notes and "fingerprint" not in earlier.notes:
            return migration.check_data(trainer.feed, earlier, trainer.encoder.vocabulary, self.settings.out)
        if (was := earlier.notes.get("fingerprint", self.fingerprint)) != self.fingerprint:
            folder.refuse_changes(self.settings.out, [f"the text was {was} and is now {self.fingerprint}"])
        return []

    def _claim(self, out: Path, stack: ExitStack) -> None:
        """A manager would claim its folder at the first save, but the metrics are written long before."""
        if self.leader:
            self.writer = stack.enter_context(open_writer(Folder(out / TRAINING_SUBFOLDER)))

    def _resume(self, checkpoints: CheckpointManager) -> list[str]:
        if not self.earlier.notes:
            return []
        if (saved := checkpoints.restore(self.trainer.loop)) is None:
            raise ValueError("the run's only snapshot is damaged, and it has no checkpoint yet; start it again")
        self._saved = saved.step if saved.path else None
        self.step, self.loss, position = saved.step, saved.extra["loss"], saved.position
        if "settings" not in saved.extra:
            position = migration.position_of(self.trainer.feed, self.earlier, saved.step)
        return [note] if (note := self.trainer.feed.seek(position)) else []

    def _choose_length(self) -> None:
        settings = self.settings
        if not (settings.steps or settings.epochs):
            length = {"steps": _STEPS_OF_A_NEW_MODEL} if settings.model is None else {"epochs": _EPOCHS}
            settings = settings.with_defaults(**length)
        self.steps = steps = settings.steps or self.step + self.trainer.feed.steps_until(settings.epochs or 0)
        self.traced = parse_steps(settings.profile)
        if self.traced and self.traced[-1] > steps:
            raise ValueError(f"--profile asks for step {self.traced[-1]}, but --steps is {steps}")
        self.settings = settings
        self.save_every = settings.save_every or min(max(steps // 10, 10), 500)
        self.eval_every = settings.eval_every or min(max(-(-steps // 4), 10), 1000)

    def _open_files(self, out: Path, stack: ExitStack) -> None:
        if self.writer is None:
            return
        self.writer.claim.check()
        if not (self.earlier.notes and (out / folder.TOKENIZER_SUBFOLDER).exists()):
            folder.write_tokenizer(out, self.trainer.base.tokenizer.files())
        self.records = stack.enter_context(
            closing(Records(out, self.step, tensorboard=bool(self.settings.tensorboard)))
        )
        folder.write_settings(out, self.settings)

    def _introduce(self, notes: list[str], changes: list[str]) -> None:
        trainer, settings, say = self.trainer, self.settings, self.display.say
        frozen = f" of adapters, beside {trainer.outline.weights:,} frozen ones," if settings.lora else ""
        say(
            f"Training {trainer.outline.trained_weights:,} weights{frozen} on {trainer.feed.description}, "
            f"on the {self.mesh.devices.flat[0].platform.upper()} mesh {self.mesh}"
            + f" in {settings.precision}"
            * (settings.precision not in (None, "float32"))
        )
        if self.step >= self.steps:
            length = "--steps" if settings.steps else "--epochs"
            say(f"{settings.out} is already at step {self.step}; raise {length} to go on")
        elif self.step:
            say(
                "; ".join(
                    [f"Resuming {settings.out} from step {self.step}" + " in memory" * (self._saved is None), *changes]
                )
            )
        for note in notes:
            say(note)

    def _check(self) -> None:
        position = self.trainer.feed.position()
        report = self.trainer.loop.check(self.trainer.batch(self.step + 1, self._rate(self.step + 1))[0])
        self.trainer.feed.seek(position)
        if not report.ok:
            raise ValueError(f"--check found a fault, so no step was taken. {report}")
        self.display.say(str(report))

    def finish(self) -> None:
        if self.settings.check:
            self._check()
        with self.checkpoints or StopRequests() as stops:
            is_main = threading.current_thread() is threading.main_thread()
            stopped_by = (
                self._train(stops.stop_requested if is_main else lambda: None) if self.step < self.steps else None
            )
            if self.step != self._saved:  # It resumed from a snapshot, and has taken no step.
                self._save()
        self.summary: dict[str, Any] = {
            "step": self.step,
            "resumed_from": self.first_step or None,
            "stopped_by": stopped_by.name if stopped_by else None,
            "loss": self.loss,
            "tokens_per_second": self.speed,
            "mesh": str(self.mesh),
            "weights": self.trainer.outline.weights,
            "trained_weights": self.trainer.outline.trained_weights,
            "out": self.settings.out and str(self.settings.out),
        }
        if stopped_by:
            self.display.say(f"Stopped by {stopped_by.name} after step {self.step}; {self._way_on()}")
            return
        self.summary |= self._scored() if self._held_out is None else self._held_out
        report = self.trainer.loop.explain()
        self.summary |= {"state_bytes": report.state_bytes, "device_bytes": report.device_bytes}
        self.summary |= ({} if report.bubble is None else {"bubble": report.bubble}) | self.trainer.sample()

    def _way_on(self) -> str:
        return (
            f"`meshloom train --out {self.settings.out}` resumes"
            if self.checkpoints
            else "with no --out, nothing was saved"
        )

    def _rate(self, step: int) -> float:
        return rate_at(self.settings, step, self.steps)

    def _scored(self) -> dict[str, float]:
        found = self.trainer.held_out()
        if bad := next((name for name, value in found.items() if not math.isfinite(value)), None):
            raise ValueError(f"the {bad.replace('_', ' ')} is {found[bad]}; start again with a lower --learning-rate")
        return found

    def _train(self, stop_requested: Callable[[], signal.Signals | None]) -> signal.Signals | None:
        """Take steps until the last, or until a signal, which is returned."""
        traced = self.traced
        if traced and traced[-1] <= self.step:
            self.display.say(f"Nothing to profile: step {traced[-1]} is already done")
        burst, stopped_by = 1, stop_requested()
        with self.display.progress(self.step, self.steps) as show, ExitStack() as tracing:
            while self.step < self.steps and not stopped_by and not self._is_told_to_stop:
                if traced and self.step + 1 == max(traced[0], self.first_step + 1) <= traced[-1]:
                    tracing.enter_context(self.trainer.loop.profile(f"{self.settings.out}/profile"))
                next_save, next_score = (
                    (self.step // every + 1) * every for every in (self.save_every, self.eval_every)
                )
                ends = (self.step + burst, next_save, next_score, self.steps, traced.start - 1, traced.stop - 1)
                count = min(end for end in ends if end > self.step) - self.step
                self._tidy_heap()
                rows, seconds = self._take_steps(count)
                self._tidy_heap()
                if self.step == traced.stop - 1:
                    tracing.close()
                self._log(rows, is_scored=self.step in (next_score, self.steps))
                show(rows[-1], self.speed or 0)
                if self._callback is not None:
                    self._call_back(self._callback, rows[-1])
                stopped_by = stop_requested()
                # Every process must take the next burst at the same length.
                seconds = max(_cluster.exchange("the next steps", seconds))
                if self._callback is None and not self.trainer.objective.samples:
                    burst = min(max(int(count * _BURST_SECONDS / seconds), 1), _LONGEST_BURST)
                if stopped_by or self._is_told_to_stop or self.step in (next_save, self.steps):
                    self._save()
                elif self.checkpoints is not None and can_restart():
                    with self.display.warnings_as_notes():
                        self.checkpoints.snapshot(self.step, self.trainer.loop, if_due=True, **self._notes())
        return stopped_by

    def _call_back(self, callback: Callback, row: dict[str, Any]) -> None:
        with self._saving_on_failure():
            self._is_told_to_stop = any(together("the callback", lambda: bool(callback(dict(row)))))

    def _tidy_heap(self) -> None:
        """Steps reuse freed memory. When one could not, the old block would stay beside the new."""
        if heap_end() > self._heap + _NOTABLE_BYTES:
            release_freed_memory()
            self._heap = heap_end()

    def _take_steps(self, count: int) -> tuple[list[dict[str, Any]], float]:
        """Their metrics, and the seconds that they took."""
        steps, start = range(self.step + 1, self.step + count + 1), time.perf_counter()
        with self._saving_on_failure():
            batches, others = zip(*(self.trainer.batch(step, self._rate(step)) for step in steps), strict=True)
        metrics = self.trainer.loop.run(batches)
        seconds = time.perf_counter() - start
        self.speed = sum(int((batch["rows"]["targets"] >= 0).sum()) for batch in batches) / seconds
        rows = []
        for at, step in enumerate(steps):
            row = {"step": step, "loss": 0.0, "gradient_norm": 0.0} | {
                name: float(x[at]) for name, x in metrics.items()
            }
            if not math.isfinite(row["loss"]) or not math.isfinite(row["gradient_norm"]):
                raise ValueError(
                    f"training diverged at step {step} (loss {row['loss']:g}, gradient norm {row['gradient_norm']:g}), "
                    "and that state was not saved; lower --learning-rate"
                )
            rows.append(row | ({"learning_rate": self._rate(step)} if self.settings.learning_rate else {}) | others[at])
        self.step, self.loss = steps[-1], rows[-1]["loss"]
        return rows, seconds

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Round the user's own code, which leaves the state whole."""
        position = self.trainer.feed.position()
        try:
            yield
        except _cluster.HostError:
            raise
        except Exception:
            if self.checkpoints is not None and self.step != self._saved:
                self.trainer.feed.seek(position)
                self._save()
                self.display.say(f"Saved step {self.step}; once the error below is mended, {self._way_on()}")
            raise

    def _log(self, rows: list[dict[str, Any]], *, is_scored: bool) -> None:
        # Scoring calls the reward, if there is one.
        with self._saving_on_failure() if self.trainer.objective.samples else nullcontext():
            try:
                self._held_out = self._scored() if is_scored else None
                rows[-1] |= self._held_out or {}
            finally:
                self._write(rows)

    def _write(self, rows: list[dict[str, Any]]) -> None:
        if self.writer is not None:
            self.writer.claim.check()
        if self.records is not None:
            self.records.add(rows)
        elif self.settings.out is None:
            self.rows += rows

    def _save(self) -> None:
        if self.records is not None:
            self.records.sync()
        if self.checkpoints is None:
            return
        self.checkpoints.save(self.step, self.trainer.loop, **self._notes())
        self._saved = self.step
        if backend_of(self.mesh.devices.flat[0]).is_host:
            self.checkpoints.wait()  # Its copy of the state would lie beside the next step's temporaries.

    def _notes(self) -> dict[str, Any]:
        """What is kept beside the state."""
        trainer = self.trainer
        extra = {name: value for name, value in self.earlier.notes.items() if name == "train"} | {
            "huggingface": trainer.record,
            "settings": folder.kept_settings(self.settings),
            "fingerprint": self.fingerprint,
            "at_random": trainer.at_random,
            "narrow": trainer.outline.is_narrow,
            "activations": trainer.activations,
            "loss": self.loss,
            "began": self.earlier.began.isoformat(),
            "plan": trainer.plan,
        }
        return {"position": trainer.feed.position(), "extra": extra}
