"""Runs a batch file through an engine."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from rayspec.actors.client.connection import Connection
from rayspec.api.errors import ApiError
from rayspec.api.service import Service
from rayspec.batch.ledger import Ledger
from rayspec.batch.lines import Line, Provenance, body_of, ignored_options
from rayspec.batch.resume import EarlierRun
from rayspec.batch.storage import OutputFile, open_input, read_input
from rayspec.batch.table import SUFFIXES, TableOutput
from rayspec.config.settings import Config
from rayspec.errors import ConfigError, EngineError, RayspecError, RequestError
from rayspec.files.progress import progress_bar
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.templates import template_dates
from rayspec.models.hub.digests import fingerprint_of

logger = logging.getLogger("rayspec")

_BATCHES_AHEAD = 2  # lines in flight, in full batches: enough that the engine never waits


@dataclass(slots=True)
class _Counts:
    """What one run has done with the input's lines."""

    total: int
    done_before: int
    answered: int = 0
    failed: int = 0
    engine_faults: int = 0  # the failures for which the line is not to blame
    first_failure: str = ""
    first_engine_fault: str = ""

    @property
    def left(self) -> int:
        return self.total - self.done_before - self.answered - self.failed

    def add(self, line: Line, outcome: dict[str, Any] | ApiError) -> None:
        if not isinstance(outcome, ApiError):
            self.answered += 1
            return
        failure = f"line {line.record.line}: {outcome}"
        self.failed += 1
        self.first_failure = self.first_failure or failure
        if outcome.status >= 500:
            self.engine_faults += 1
            self.first_engine_fault = self.first_engine_fault or failure

    def require_success(self) -> None:
        if self.left:
            raise EngineError(f"Stopped by SIGTERM with {self.left} lines left. Run the command again to go on.")
        if self.engine_faults:
            raise EngineError(
                f"The engine failed on {self.engine_faults} of the lines. Run the command again to answer them. "
                f"The first was {self.first_engine_fault}"
            )
        if self.failed == self.total:
            raise RequestError(f"No line was answered. The first to fail was {self.first_failure}")


@dataclass(slots=True)
class BatchJob:
    source: str
    destination: str
    config: Config
    defaults: dict[str, Any]  # sampling fields for the lines that lack them
    served_names: list[str]
    parsers: Parsers = field(default_factory=Parsers)
    _stopping: bool = False

    def run(self, address: str | None) -> None:
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(open_input(self.source))
            ledger = undo.enter_context(contextlib.closing(Ledger(self.source)))
            self._survey(file, ledger)
            kind = TableOutput if self.destination.lower().endswith(SUFFIXES) else OutputFile
            output = undo.enter_context(contextlib.closing(kind(self.destination, self.source)))
            earlier = EarlierRun(output, ledger, self._run_id)
            earlier.read()

            # The engine starts even if every line is answered, because only its fingerprint shows who answered them.
            connection = Connection.to_new_engine(self.config, address, undo)
            date = earlier.date or template_dates.today()
            has_adapter = self.config.lora.__contains__
            service = Service(connection.handle, self.served_names, self.parsers, has_adapter, today=date)
            provenance = Provenance(self._run_id, _fingerprint(service, connection), date)
            earlier.require_fingerprint(provenance.fingerprint)
            earlier.repair()

            counts = _Counts(total=ledger.total, done_before=ledger.answered)
            lines = ledger.unanswered(read_input(file, self.source))
            with progress_bar(None, ledger.total, ledger.answered, "line") as bar:

                def save(line: Line, outcome: dict[str, Any] | ApiError) -> None:
                    output.append(line.result(provenance, outcome))
                    counts.add(line, outcome)
                    bar.update()

                asyncio.run(self._answer_all(lines, service, connection, save))
            if not counts.left:
                output.finish(file, ledger)
        summary = f"{counts.answered} answered, {counts.failed} failed, {counts.done_before} done before"
        print(f"{self.destination}: {summary}", file=sys.stderr)
        counts.require_success()

    @property
    def _run_id(self) -> str:
        """A digest that is equal for runs whose answers belong in one file.

        It covers the drafter only under a reward, since otherwise the drafter cannot change an answer.
        """
        config = self.config
        lossy = [config.draft_model, config.draft.quantize, config.reward.model_dump()] if config.reward.on else []
        identity = json.dumps([config.target_model, self.defaults, *lossy], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:12]

    def _survey(self, file: IO[bytes], ledger: Ledger) -> None:
        """Add the input's records to the ledger, and refuse a file of which no line could be answered."""
        self.config.require_no_adapter_named(self.served_names)
        served = None, "", self.config.target_model, *self.served_names, *self.config.lora
        usable, other, problem = False, None, None
        warnings: dict[str, str] = {}
        for record in read_input(file, self.source):
            ledger.add(record)
            warnings = ignored_options(record) | warnings
            model = body_of(record).get("model")
            usable |= model in served and not record.error
            other = other or (None if model in served else model)
            problem = problem or (record.error and f"line {record.line}: {record.error}")
        if other and not usable:
            raise ConfigError(
                f"{self.source} asks for the model {other}, and the target is {self.config.target_model}. "
                f"Give --target {other}, or --served-model-name {other} to answer with this one."
            )
        if not usable:
            raise ConfigError(f"{self.source} has no requests ({problem or 'it is empty. Write one object a line'}).")
        for warning in warnings.values():
            logger.warning("%s, %s", self.source, warning)

    async def _answer_all(
        self,
        lines: Iterator[Line],
        service: Service,
        connection: Connection,
        save: Callable[[Line, dict[str, Any] | ApiError], None],
    ) -> None:
        async def work() -> None:
            for line in itertools.takewhile(lambda _: not self._stopping, lines):
                save(line, await self._answer(line, service, connection))

        if threading.current_thread() is threading.main_thread():  # the lines in flight are finished first
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, setattr, self, "_stopping", True)
        await asyncio.gather(*(work() for _ in range(_BATCHES_AHEAD * connection.handle.capacity)))

    async def _answer(self, line: Line, service: Service, connection: Connection) -> dict[str, Any] | ApiError:
        try:
            url, body = line.request(self.defaults)
            call = service.routes[url](body)
            return call.response([each async for each in connection.apieces(call.requests)])
        except RayspecError as error:
            if isinstance(error, EngineError) and (cause := (await connection.status()).error):
                raise EngineError(f"{cause} The finished lines are saved: run the command again to go on.") from None
            return ApiError.of(error)


def _fingerprint(service: Service, connection: Connection) -> str:
    """Return the fingerprint of the engine with all its adapters."""
    if adapters := connection.controls.adapters():
        return fingerprint_of(service.fingerprint, adapters)
    return service.fingerprint
