"""Runs answers against their problems' tests, each once."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil

from rayspec.files.progress import progress_bar
from rayspec.tools.evaluation.ds1000 import Problem
from rayspec.tools.evaluation.journal import Journal
from rayspec.tools.evaluation.sandbox import Sandbox


class Scorer:
    def __init__(self, sandbox: Sandbox, journal: Journal) -> None:
        self._sandbox = sandbox
        self._identity = sandbox.identity()
        self._journal = journal

    def passes(self, title: str, attempts: Sequence[tuple[Problem, str]]) -> list[bool]:
        """Return whether each solution passes its problem's tests. Results in the journal are reused."""
        programs = [problem.program(code) for problem, code in attempts]
        unknown = [program for program in dict.fromkeys(programs) if self._journal.get(self._identity, program) is None]

        # Each program gets a core of its own, and the memory that the sandbox allows it.
        fitting = psutil.virtual_memory().available // self._sandbox.memory_bytes
        pool = ThreadPoolExecutor(max(1, min(len(os.sched_getaffinity(0)), fitting)))
        try:
            runs = {pool.submit(self._sandbox.passes, program): program for program in unknown}
            with progress_bar(title, len(runs), 0, "program") as bar:
                for run in as_completed(runs):  # The sandbox's time limit bounds this wait.
                    self._journal.put(self._identity, runs[run], result=run.result())
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)
        return [self._journal.get(self._identity, program) for program in programs]

    def scorable(self, problems: list[Problem], wanted: int) -> tuple[list[Problem], list[Problem]]:
        """Return the first `wanted` problems whose reference solutions pass here, and those skipped on the way."""
        good: list[Problem] = []
        bad: list[Problem] = []
        while True:
            num_tried = len(good) + len(bad)
            candidates = problems[num_tried : num_tried + wanted - len(good)]
            if not candidates:
                return good, bad

            passes = self.passes("Reference solutions", [(problem, problem.reference) for problem in candidates])
            for problem, passed in zip(candidates, passes, strict=True):
                if passed:
                    good.append(problem)
                else:
                    bad.append(problem)
