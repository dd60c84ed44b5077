"""Compares programs on the CPU by giving each the machine for a slice of time, while the others are stopped.

A shared machine's speed drifts by 10% between one step and the next, which hides a difference of a few percent. Slices
are shorter than the drift, so it falls on all alike. All the programs must fit in memory at once.
"""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .watch import STEP_LINE, RunFailed, end_family

SLICE_SECONDS = 0.5  # refilling the caches takes about 1% of that, for every contender
# For contenders that use different numbers of cores. A hypervisor may wake an idle virtual core on the other hardware
# thread of a busy one, and leave both at half speed for half a second: a cost of the slicing, and of no real run.
LONG_SLICE_SECONDS = 4.0


@dataclass(frozen=True)
class Program:
    """It prints step lines for longer than it is watched."""

    command: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)


class Process:
    """In a process group of its own, which the kernel hangs up on if the benchmark dies while it is stopped."""

    def __init__(self, program: Program, folder: Path) -> None:
        self.command = program.command
        self.popen = subprocess.Popen(
            program.command, cwd=folder, env={**os.environ, **program.environment}, preexec_fn=os.setpgrp,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        assert self.popen.stdout is not None
        self.pipe = self.popen.stdout
        self.lines = [""]  # the last is unfinished
        self.step_ends: list[float] = []

    def read(self, now: float) -> None:
        text = os.read(self.pipe.fileno(), 1 << 16).decode(errors="replace")
        if not text:
            raise RunFailed(self.command, "\n".join(self.lines))
        lines = (self.lines.pop() + text).split("\n")
        self.lines += lines
        self.step_ends += [now for line in lines[:-1] if STEP_LINE.match(line)]

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def close(self) -> None:
        end_family(self.popen)
        self.pipe.close()


class Contender:
    """Programs that run together, by a clock that stands still while they are stopped."""

    def __init__(self, processes: Sequence[Process], slice_seconds: float) -> None:
        self.processes = processes
        self.slice_seconds = slice_seconds
        self.seconds = 0.0

    def steps(self) -> int:
        return min(len(process.step_ends) for process in self.processes)

    def run_while(self, wanted: Callable[[float], bool]) -> None:
        """`wanted` is given the seconds since this call began."""
        with selectors.DefaultSelector() as selector:
            start = time.monotonic()
            for process in self.processes:
                selector.register(process.pipe, selectors.EVENT_READ, process)
                process.send(signal.SIGCONT)
            while wanted(time.monotonic() - start):
                for key, _ in selector.select(self.slice_seconds - (time.monotonic() - start) % self.slice_seconds):
                    key.data.read(self.seconds + time.monotonic() - start)
            for process in self.processes:
                process.send(signal.SIGSTOP)
            self.seconds += time.monotonic() - start

    def warm_up(self) -> None:
        """Through the first step, which also loads, and touches memory for the first time."""
        self.run_while(lambda _: self.steps() == 0)
        for process in self.processes:
            del process.step_ends[:-1]

    def step_seconds(self) -> float:
        """The mean, of the slowest program."""
        return max((ends[-1] - ends[0]) / (len(ends) - 1) for ends in (each.step_ends for each in self.processes))


def step_seconds_in_slices(
    contenders: Sequence[Sequence[Program]], steps: int, folder: Path, slice_seconds: float
) -> list[float]:
    """For each contender. All go on until the last has taken this many steps after its first."""
    with contextlib.ExitStack() as stack:
        started = []
        for programs in contenders:
            processes = [stack.enter_context(contextlib.closing(Process(program, folder))) for program in programs]
            started.append(Contender(processes, slice_seconds))
            started[-1].warm_up()
        while any(contender.steps() <= steps for contender in started):
            for contender in started:
                contender.run_while(lambda seconds: seconds < slice_seconds)
        return [contender.step_seconds() for contender in started]
