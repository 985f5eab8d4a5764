"""Times workloads natively and remoted, in turn, with the GPU otherwise idle.

Importing PyTorch and building a model take far longer than the timed part. So all processes get
ready together, stand by, and are then released one at a time.
"""

import contextlib
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from processes import Child, Failure
from rig import PROGRAMS, Rig, Side
from values import require_same_value, result_row

# Marks the lines of programs/prompted.py among those of the workload.
PROMPTED = "prompted:"
# The speed of these differs by up to a tenth from one process to the next, and stays so while it
# lives. So they get new processes after this many rounds.
BY_PROCESS = {"launch", "round_trip", "compiled", "gpt2_decode", "upload_pageable"}
ROUNDS_OF_A_PROCESS = 3


@dataclass
class Measurement:
    """One workload's cost in each round, or why there is none."""

    name: str
    unit: str = ""
    costs: dict[Side, list[float]] = field(default_factory=lambda: {side: [] for side in Side})
    failure: str = ""

    def median(self, side: Side) -> float:
        return statistics.median(self.costs[side])

    def ratio(self) -> float:
        """Remoted over native, round by round, since a machine's speed drifts for both."""
        rounds = zip(self.costs[Side.REMOTED], self.costs[Side.NATIVE], strict=True)
        return statistics.median(remoted / native for remoted, native in rounds)

    @contextlib.contextmanager
    def noting_failure(self, where: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.failure = self.failure or f"{where} {failure}"


class Pair:
    """A native and a remoted process of one workload.

    A lasting pair repeats its timed part in every round. Any other runs whole, and only once.
    """

    def __init__(
        self, rig: Rig, measurement: Measurement, lasting: bool, stack: contextlib.ExitStack
    ) -> None:
        self._rig, self._measurement, self._lasting = rig, measurement, lasting
        program = [sys.executable, str(PROGRAMS / "prompted.py"), "timed" if lasting else "whole"]
        program += [str(rig.workloads), measurement.name]
        self._children: dict[Side, Child] = {
            side: stack.enter_context(rig.start(side, program)) for side in Side
        }
        self._seconds: dict[Side, list[float]] = {side: [] for side in Side}
        self._stdout: dict[Side, str] = {}

    def wait_until_ready(self) -> None:
        for side, child in self._children.items():
            with self._measurement.noting_failure(side):
                child.receive(self._rig.limit(150), PROMPTED)

    def run_round(self, order: Sequence[Side]) -> None:
        for side in order:
            if self._measurement.failure:
                return
            with self._measurement.noting_failure(side):
                child = self._children[side]
                child.send("go")
                if self._lasting:
                    self._seconds[side].append(float(child.receive(self._rig.limit(40), PROMPTED)))
                else:
                    self._stdout[side] = child.finish(self._rig.limit(90)).require_success().stdout

    def dismiss(self) -> None:
        if self._lasting:
            for child in self._children.values():
                child.send("stop")

    def collect(self) -> None:
        measurement = self._measurement
        for side, child in self._children.items():
            if measurement.failure:
                return
            with measurement.noting_failure(side):
                if self._lasting:
                    self._stdout[side] = child.finish(30).require_success().stdout
                row = result_row(self._stdout[side])
                # The workload reports its last round, and so gives the scale of its unit.
                seconds = self._seconds[side] or [1.0]
                measurement.costs[side] += [row["cost"] * each / seconds[-1] for each in seconds]
                measurement.unit = row["unit"]
        if not measurement.failure:
            with measurement.noting_failure("the"):
                require_same_value(measurement.name, *(self._stdout[side] for side in Side))


def run_rounds(
    rig: Rig, measurements: Sequence[Measurement], rounds: Sequence[int], reuse: bool
) -> None:
    with contextlib.ExitStack() as stack:
        by_round: dict[int, list[Pair]] = {number: [] for number in rounds}
        pairs: list[Pair] = []
        for measurement in measurements:
            # Start-up can be timed only once in a process.
            lasting = reuse and measurement.name != "startup"
            for number in rounds:
                is_spent = measurement.name in BY_PROCESS and number % ROUNDS_OF_A_PROCESS == 0
                if number == rounds[0] or is_spent or not lasting:
                    pairs.append(Pair(rig, measurement, lasting, stack))
                by_round[number].append(pairs[-1])
        for pair in pairs:
            pair.wait_until_ready()
        for number, members in by_round.items():
            print(f"round {number + 1}", file=sys.stderr, flush=True)
            for pair in members:
                # Neither side always runs on the card that the other has just warmed.
                pair.run_round(list(Side)[:: -1 if number % 2 else 1])
        for pair in pairs:
            pair.dismiss()
        for pair in pairs:
            pair.collect()


def measure(rig: Rig, names: Sequence[str], rounds: int, fresh: bool) -> list[Measurement]:
    measurements = [Measurement(name) for name in names]
    hooks = re.findall(r"^def (timed|main)\(", rig.workloads.read_text(), re.MULTILINE)
    if len(hooks) == 2 and not fresh:
        run_rounds(rig, measurements, range(rounds), reuse=True)
    else:
        for number in range(rounds):
            run_rounds(rig, [m for m in measurements if not m.failure], [number], reuse=False)
    return measurements
