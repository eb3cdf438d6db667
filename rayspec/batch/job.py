"""Runs a batch file through an engine."""

import asyncio
import contextlib
import hashlib
import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.resuming import connect_for_resuming
from rayspec.api.errors import ApiError
from rayspec.api.service import Service
from rayspec.batch.ledger import Ledger
from rayspec.batch.lines import Line, Outcome, Provenance, body_of, foreign_option_warnings
from rayspec.batch.output import OutputFile
from rayspec.batch.resume import EarlierRun
from rayspec.batch.storage import open_input, read_input
from rayspec.batch.table import PARQUET_SUFFIXES, TableOutput
from rayspec.config.settings import Config
from rayspec.errors import ConfigError, EngineError, RayspecError, RequestError
from rayspec.files.progress import progress_bar
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.templates import template_dates
from rayspec.models.hub.digests import fingerprint_of

logger = logging.getLogger("rayspec")

# The lines in flight would fill the engine this many times, so that the engine never waits for a line.
_BATCHES_IN_FLIGHT = 2


@dataclass(slots=True)
class _RunStats:
    """What one run has done with the input's lines."""

    num_lines: int
    num_done_before: int
    num_answered: int = 0
    num_failed: int = 0
    num_engine_faults: int = 0  # These are the failures for which the line is not to blame.
    first_failure: str = ""
    first_engine_fault: str = ""

    @property
    def num_left(self) -> int:
        return self.num_lines - self.num_done_before - self.num_answered - self.num_failed

    def add(self, line: Line, outcome: Outcome) -> None:
        if not isinstance(outcome, ApiError):
            self.num_answered += 1
            return

        failure = f"line {line.record.line}: {outcome}"
        self.num_failed += 1
        if not self.first_failure:
            self.first_failure = failure
        if outcome.status >= 500:
            self.num_engine_faults += 1
            if not self.first_engine_fault:
                self.first_engine_fault = failure

    def summary(self) -> str:
        return f"{self.num_answered} answered, {self.num_failed} failed, {self.num_done_before} done before"

    def require_success(self) -> None:
        """Fail a run that must be repeated, or that answered nothing. Some wrong lines alone do not fail a run."""
        if self.num_left:
            raise EngineError(f"Stopped by SIGTERM with {self.num_left} lines left. Run the command again to go on.")
        if self.num_engine_faults:
            raise EngineError(
                f"The engine failed on {self.num_engine_faults} of the lines. Run the command again to answer them. "
                f"The first was {self.first_engine_fault}"
            )
        if self.num_failed == self.num_lines:
            raise RequestError(f"No line was answered. The first to fail was {self.first_failure}")


@dataclass(slots=True)
class BatchJob:
    """One run of `rayspec batch`. It answers the input's lines that the output does not answer yet."""

    source: str
    destination: str
    config: Config
    defaults: dict[str, Any]  # These sampling fields apply to the lines that lack them.
    served_names: list[str]
    parsers: Parsers = field(default_factory=Parsers)
    _is_stopping: bool = False

    def run(self, address: str | None) -> None:
        """Run the job on the Ray cluster at this address, or else on an embedded cluster."""
        with contextlib.ExitStack() as cleanup:
            stats = self._run(address, cleanup)
        print(f"{self.destination}: {stats.summary()}", file=sys.stderr)
        stats.require_success()

    def _run(self, address: str | None, cleanup: contextlib.ExitStack) -> _RunStats:
        # Both files are checked first, since the engine takes long to start.
        input_file = cleanup.enter_context(open_input(self.source))
        ledger = Ledger(self.source)
        cleanup.callback(ledger.close)
        self._scan_input(input_file, ledger)

        output = self._open_output()
        cleanup.callback(output.close)
        earlier_run = EarlierRun(output, ledger, self._run_id)
        earlier_run.read()

        def continues_batch(connection: Connection) -> bool:
            activations = connection.handle.topology.target.activations
            return earlier_run.is_continued_by(_fingerprint(connection), activations)

        # The engine starts even if every line is answered. Only its fingerprint shows whether it gave those answers.
        connection = connect_for_resuming(self.config, address, cleanup, continues_batch)
        date = earlier_run.date or template_dates.today()
        service = Service(
            connection.handle,
            self.served_names,
            self.parsers,
            has_adapter=lambda name: name in self.config.lora,
            today=date,
        )
        provenance = Provenance(self._run_id, _fingerprint(connection), date)
        earlier_run.require_fingerprint(provenance.fingerprint)
        earlier_run.repair()

        stats = _RunStats(num_lines=ledger.num_lines, num_done_before=ledger.num_answered)
        lines = ledger.unanswered(read_input(input_file, self.source))
        with progress_bar(title=None, total=ledger.num_lines, done=ledger.num_answered, unit="line") as bar:

            def save(line: Line, outcome: Outcome) -> None:
                output.append(line.result(provenance, outcome))
                stats.add(line, outcome)
                bar.update()

            asyncio.run(self._answer_all(lines, service, connection, save))

        if stats.num_left == 0:
            output.finish(input_file, ledger)
        return stats

    @property
    def _run_id(self) -> str:
        """A digest that is equal for runs whose answers belong in one file.

        The digest covers the drafter only under a reward, since otherwise the drafter cannot change an answer.
        """
        config = self.config
        parts = [config.target_model, self.defaults]
        if config.reward.on:
            parts += [config.draft_model, config.draft.quantize, config.reward.model_dump()]
        text = json.dumps(parts, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def _open_output(self) -> OutputFile:
        if self.destination.lower().endswith(PARQUET_SUFFIXES):
            return TableOutput(self.destination, self.source)
        return OutputFile(self.destination, self.source)

    def _scan_input(self, input_file: IO[bytes], ledger: Ledger) -> None:
        """Add the input's records to the ledger, and refuse a file of which no line could be answered."""
        self.config.require_no_adapter_named(self.served_names)
        # A line that names no model is for the target.
        served_models = (None, "", self.config.target_model, *self.served_names, *self.config.lora)

        has_usable_line = False
        other_model = None
        first_error = None
        warnings: dict[str, str] = {}  # Each option gets one warning, for its first line.
        for record in read_input(input_file, self.source):
            ledger.add(record)
            for option, warning in foreign_option_warnings(record).items():
                warnings.setdefault(option, warning)

            model = body_of(record).get("model")
            if record.error:
                first_error = first_error or f"line {record.line}: {record.error}"
            elif model in served_models:
                has_usable_line = True
            else:
                other_model = other_model or model

        if not has_usable_line:
            if other_model:
                raise ConfigError(
                    f"{self.source} asks for the model {other_model}, and the target is {self.config.target_model}. "
                    f"Give --target {other_model}, or --served-model-name {other_model} to answer with this one."
                )
            cause = first_error or "it is empty. Write one object a line"
            raise ConfigError(f"{self.source} has no requests ({cause}).")

        for warning in warnings.values():
            logger.warning("%s, %s", self.source, warning)

    async def _answer_all(
        self,
        lines: Iterator[Line],
        service: Service,
        connection: Connection,
        save: Callable[[Line, Outcome], None],
    ) -> None:
        """Answer the lines concurrently. After a SIGTERM, the lines in flight are finished, and no other starts."""

        async def answer_lines() -> None:
            for line in lines:  # All the tasks take their lines from this one iterator.
                if self._is_stopping:
                    return
                outcome = await self._answer(line, service, connection)
                save(line, outcome)

        def stop() -> None:
            self._is_stopping = True

        if threading.current_thread() is threading.main_thread():  # Only the main thread can handle signals.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)

        num_tasks = _BATCHES_IN_FLIGHT * connection.handle.capacity
        await asyncio.gather(*(answer_lines() for _ in range(num_tasks)))

    async def _answer(self, line: Line, service: Service, connection: Connection) -> Outcome:
        """Return a line's response or its error. Raise only if the engine is down, which ends the run."""
        try:
            url, body = line.request(self.defaults)
            call = service.routes[url](body)
            pieces = [piece async for piece in connection.apieces(call.requests)]
            return call.response(pieces)
        except EngineError as error:
            status = await connection.status()
            if status.error:
                raise EngineError(
                    f"{status.error} The finished lines are saved: run the command again to go on."
                ) from None
            return ApiError.of(error)
        except RayspecError as error:
            return ApiError.of(error)


def _fingerprint(connection: Connection) -> str:
    """Return the fingerprint of the engine with all its adapters."""
    adapters = connection.controls.adapters()
    if adapters:
        return fingerprint_of(connection.handle.fingerprint, adapters)
    return connection.handle.fingerprint
