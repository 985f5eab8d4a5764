"""Child processes under a time limit, and what /proc says of them."""

import contextlib
import os
import queue
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

NOT_SERVED = re.compile(r"^vgpu: .*(not supported|cannot reach)")


class Failure(Exception):
    """A check did not hold; the message says why."""


class Skipped(Exception):
    """A check cannot run on this machine; the message says why."""


@dataclass(frozen=True)
class Outcome:
    """How a process ended. Its status is None when it had to be killed for taking too long."""

    status: int | None
    stdout: str
    stderr: str

    def not_served(self) -> list[str]:
        return [line for line in self.stderr.splitlines() if NOT_SERVED.search(line)]

    def describe(self) -> str:
        if self.status is None:
            ending = "ran out of time"
        elif self.status < 0:
            ending = f"died of {signal.Signals(-self.status).name}"
        else:
            ending = f"exited with {self.status}"
        tail = self.stderr.splitlines()[-10:]
        earlier = [line for line in self.not_served() if line not in tail]
        return "\n  ".join([ending, *(line[:240] for line in earlier + tail)])

    def require_success(self) -> Self:
        if self.status != 0:
            raise Failure(self.describe())
        return self


class Child:
    """A running process that can be talked to in lines. Leaving its `with` block ends it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        # A file rather than a pipe: a stray grandchild cannot then hold up the reading.
        self._stderr = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            errors="replace",
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._lines: queue.Queue[str | None] = queue.Queue()
        self._reader = threading.Thread(target=self._read_stdout, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal_all(signal.SIGKILL)
        self._process.wait()
        self._stderr.close()

    def _read_stdout(self) -> None:
        for line in self._process.stdout or ():
            self._lines.put(line)
        self._lines.put(None)

    def _signal_all(self, number: int) -> None:
        if self._process.poll() is None:
            for pid in family(self.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def send(self, line: str) -> None:
        # The next `receive` reports a process that has gone, along with its last words.
        if self._process.stdin and not self._process.stdin.closed:
            with contextlib.suppress(BrokenPipeError):
                print(line, file=self._process.stdin, flush=True)

    def receive(self, limit: float, prefix: str = "") -> str:
        """The rest of the next line that starts with `prefix`."""
        deadline = time.monotonic() + limit
        try:
            while line := self._lines.get(timeout=max(0, deadline - time.monotonic())):
                if line.startswith(prefix):
                    return line.removeprefix(prefix).strip()
        except queue.Empty:
            raise Failure(self.finish(0).describe()) from None
        raise Failure(self.finish(5).describe())

    def finish(self, limit: float) -> Outcome:
        """Closes stdin and waits for the end."""
        if self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
        try:
            status = self._process.wait(limit)
        except subprocess.TimeoutExpired:
            # Python answers this signal by printing where it was stuck.
            self._signal_all(signal.SIGABRT)
            status = None
        self._reader.join(2)
        lines = [self._lines.get() for _ in range(self._lines.qsize())]
        self._stderr.seek(0)
        return Outcome(status, "".join(filter(None, lines)), self._stderr.read())


def run(command: Sequence[str], environment: Mapping[str, str], limit: float) -> Outcome:
    with Child(command, environment) as child:
        return child.finish(limit)


def wait_until(condition: Callable[[], bool], limit: float, otherwise: str) -> None:
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(otherwise)
        time.sleep(0.05)


def _stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def is_running(pid: int) -> bool:
    """A process whose first thread has ended keeps the card's memory until its last one has."""
    try:
        fields = _stat(pid)
    except OSError:
        return False
    state, threads = fields[0], int(fields[17])
    return state != "Z" or threads > 1


def family(root: int) -> list[int]:
    """A process and all its descendants."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            children.setdefault(int(_stat(pid)[1]), []).append(pid)
    found = [root]
    for pid in found:
        found.extend(children.get(pid, ()))
    return found


def worker_of(root: int) -> int:
    """The one worker below a `vgpuctl run`."""
    workers = []
    for pid in family(root):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/exe").readlink().name == "vgpu-worker":
                workers.append(pid)
    if len(workers) != 1:
        raise Failure(f"found {len(workers)} workers below vgpuctl run, not one")
    return workers[0]


def cpu_seconds(pid: int) -> float:
    user, system = _stat(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def own_memory_kib(pid: int) -> int:
    """Resident memory, less the shared window where the kernel tells the two apart."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    return int(fields.get("RssAnon", fields["VmRSS"]).split()[0])
