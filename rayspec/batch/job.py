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
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from rayspec.actors.connection import Connection
from rayspec.api.errors import ApiError
from rayspec.api.service import Service
from rayspec.batch.ledger import Ledger
from rayspec.batch.lines import Line, body_of, ignored_options
from rayspec.batch.resume import EarlierRun
from rayspec.batch.storage import OutputFile, open_input, read_input
from rayspec.batch.table import SUFFIXES, TableOutput
from rayspec.config.settings import Config
from rayspec.errors import ConfigError, EngineError, RayspecError
from rayspec.files.progress import progress_bar
from rayspec.frontend.parser_names import Parsers
from rayspec.models.digests import fingerprint_of

logger = logging.getLogger("rayspec")

_BATCHES_AHEAD = 2  # lines in flight, in full batches: enough that the engine never waits


@dataclass(slots=True)
class BatchJob:
    source: str
    destination: str
    config: Config
    defaults: dict[str, Any]  # sampling fields for the lines that lack them
    served_names: list[str]
    parsers: Parsers = field(default_factory=Parsers)
    _fingerprint: str = ""  # of the engine with all its adapters
    _failed: int = 0
    _written: int = 0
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
            if ledger.answered == ledger.total:
                earlier.repair()
            else:
                connection = Connection.to_new_engine(self.config, address, undo)
                service = Service(connection.launched, self.served_names, self.parsers, self.config.lora.__contains__)
                adapters = connection.controls.adapters()
                self._fingerprint = fingerprint_of(service.fingerprint, adapters) if adapters else service.fingerprint
                earlier.require_fingerprint(self._fingerprint)
                earlier.repair()
                lines = ledger.unanswered(read_input(file, self.source))
                with progress_bar(None, ledger.total, ledger.answered, "line") as bar:
                    asyncio.run(self._answer_all(lines, service, connection, output, bar))
            if not (left := ledger.total - ledger.answered - self._written):
                output.finish(file, ledger)
        answered = self._written - self._failed
        summary = f"{answered} answered, {self._failed} failed, {ledger.answered} done before"
        print(f"{self.destination}: {summary}", file=sys.stderr)
        if left:
            raise EngineError(f"Stopped by SIGTERM with {left} lines left. Run the command again to go on.")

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
        self, lines: Iterator[Line], service: Service, connection: Connection, output: OutputFile, bar: Any
    ) -> None:
        async def work() -> None:
            for line in itertools.takewhile(lambda _: not self._stopping, lines):
                outcome = await self._answer(line, service, connection)
                output.append(line.result(self._run_id, self._fingerprint, outcome))
                self._failed += isinstance(outcome, ApiError)
                self._written += 1
                bar.update()

        if threading.current_thread() is threading.main_thread():  # the lines in flight are finished first
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, setattr, self, "_stopping", True)
        await asyncio.gather(*(work() for _ in range(_BATCHES_AHEAD * connection.launched.capacity)))

    async def _answer(self, line: Line, service: Service, connection: Connection) -> dict[str, Any] | ApiError:
        try:
            url, body = line.request(self.defaults)
            call = service.routes[url](body)
            return call.response([each async for each in connection.apieces(call.requests)])
        except RayspecError as error:
            if isinstance(error, EngineError) and (cause := (await connection.status()).error):
                raise EngineError(f"{cause} The finished lines are saved: run the command again to go on.") from None
            return ApiError.of(error)
