"""Has swappable tenants share what a resident one leaves of the card. Exits 1 on a miss."""

import argparse
import contextlib
import math
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pynvml
from processes import Child, Failure, family, wait_until
from rig import PROGRAMS, Rig, Side, add_options, open_rig
from tenants import SharedCard, TenantTools, Vgpu, shared_card

KINDS = ["plain", "graph", "expandable", "async", "texture", "shared"]
SLEEPER = [sys.executable, "-P", str(PROGRAMS / "sleeper.py")]
# A context, its libraries, and what a check needs for a moment.
OVERHEAD_GIB = 2
# Long enough for a tenant to count as idle.
IDLE = 0.7


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    least: float = float("-inf")
    most: float = float("inf")

    def is_met(self) -> bool:
        return self.least <= self.value <= self.most

    def verdict(self) -> str:
        if math.isinf(self.least) and math.isinf(self.most):
            return ""
        return "met" if self.is_met() else "**missed**"


@dataclass
class Scene:
    """A card of which `room` gibibytes are left to swappable vGPUs."""

    rig: Rig
    card: SharedCard
    resident: Vgpu
    room: int

    def vgpu(self) -> Vgpu:
        return self.card.vgpu("--swappable", "--memory", f"{self.room}GiB", "--share", "10%")

    def start(self, vgpu: Vgpu, kind: str, gibibytes: int) -> Child:
        return self.card.stack.enter_context(vgpu.start([*SLEEPER, kind, str(gibibytes)]))

    def tenants(self, kinds: list[str], gibibytes: int) -> list[Child]:
        tenants = [self.start(self.vgpu(), kind, gibibytes) for kind in kinds]
        for tenant in tenants:
            self.answer(tenant)
        return tenants

    def answer(self, tenant: Child) -> str:
        return tenant.receive(self.rig.limit(150), "#")

    def ask(self, tenant: Child, order: str) -> str:
        tenant.send(order)
        return self.answer(tenant)

    def check(self, tenant: Child) -> None:
        if self.ask(tenant, "check") != "True":
            raise Failure("a tenant's memory has changed")

    def on_card(self) -> dict[int, int]:
        """The bytes of each of its own workers, whose supervisor the resident vGPU started."""
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(device())
        own = family(self.resident.run.pid)
        return {it.pid: it.usedGpuMemory for it in processes if it.pid in own}


def device() -> object:
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def free_mib() -> tuple[int, int]:
    """The card's, and the host's."""
    host = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    return pynvml.nvmlDeviceGetMemoryInfo(device()).free >> 20, int(host) >> 10


@contextlib.contextmanager
def scene(rig: Rig, room: int) -> Iterator[Scene]:
    memory = pynvml.nvmlDeviceGetMemoryInfo(device(), pynvml.nvmlMemory_v2)
    # A little less, since CUDA's total is not quite NVML's.
    sold = ((memory.total - memory.reserved) >> 20) - (room << 10) - 32
    with shared_card(rig, TenantTools(rig)) as card:
        yield Scene(rig, card, card.vgpu("--memory", f"{sold}MiB", "--share", "40%"), room)


def answers(rig: Rig) -> Iterator[Figure]:
    with scene(rig, 10) as it:
        tenants, order = it.tenants(KINDS, 5), random.Random(17)
        right, start = 0, time.monotonic()
        for request in range(200):
            asked = time.monotonic()
            try:
                right += it.ask(order.choice(tenants), "check") == "True"
            except Failure as failure:
                waited = time.monotonic() - asked
                where = f"after {right} right answers of {request}, and a wait of {waited:.0f} s"
                raise Failure(f"{where}, a tenant {failure}") from None
        yield Figure("Seconds for each answer", (time.monotonic() - start) / 200)
        yield Figure("Right answers of 200, from tenants with three times the room", right, 200)


def wakes(rig: Rig) -> Iterator[Figure]:
    with rig.start(Side.NATIVE, [*SLEEPER, "plain", "16"]) as native:
        native.send("copy\ncheckpoint")
        _, copy, checkpoint = (native.receive(rig.limit(90), "#") for _ in range(3))
    with scene(rig, 16 + 2 * OVERHEAD_GIB) as it:
        tenants, seconds = it.tenants(["plain"] * 2, 16), []
        for tenant in tenants * 6:
            seconds.append(float(it.ask(tenant, "touch")))
            time.sleep(IDLE)
        # The first swap of each may find its swap space not yet ready.
        wake = statistics.median(seconds[2:])
        yield Figure("Seconds to wake 16 GiB while another 16 GiB leave", wake, most=1)
        yield Figure("That over copying both ways at once", wake / float(copy), most=1.5)
        for name, figure in zip(["checkpoint", "restore"], checkpoint.split(), strict=True):
            yield Figure(f"Seconds of NVIDIA's {name} for as much", float(figure))

        alone = float(it.ask(tenants[1], "work 3"))
        for tenant in tenants:
            tenant.send("work 20")
        together = sum(float(it.answer(tenant)) for tenant in tenants)
        yield Figure("Two busy ones that do not fit, over one alone", together / alone, 0.8)

        neighbour = it.start(it.resident, "plain", 1)
        it.answer(neighbour)
        alone = float(it.ask(neighbour, "work 3"))
        neighbour.send("work 8")
        end = time.monotonic() + 8
        while time.monotonic() < end:
            tenants.reverse()
            it.ask(tenants[0], "touch")
        yield Figure("A resident neighbour during swaps", float(it.answer(neighbour)) / alone, 0.9)
        for tenant in tenants:
            it.check(tenant)


def parking(rig: Rig) -> Iterator[Figure]:
    with scene(rig, 6) as it:
        others = it.on_card()
        tenants = it.tenants(["graph", "texture", "jpeg"], 1)
        for tenant in tenants:
            it.check(tenant)
        workers = it.on_card().keys() - others.keys()
        if len(workers) != len(tenants):
            raise Failure("NVML does not list the workers")
        it.ask(it.tenants(["plain"], 1)[0], "fill")
        held = sum(it.on_card().get(worker, 0) for worker in workers)
        yield Figure("MiB that three parked vGPUs hold", held >> 20, most=0)
        for tenant in tenants:
            it.check(tenant)


def decoding(rig: Rig) -> Iterator[Figure]:
    """A tenant with a hardware decoder is never parked, and must still make room."""
    with scene(rig, 8) as it:
        right = sum(
            it.ask(one, "check") == "True" for one in it.tenants(["decoder", "plain"], 4) * 4
        )
        yield Figure("Right answers of 8, with a JPEG decoder that is swapped", right, 8)


def leaks(rig: Rig) -> Iterator[Figure]:
    before, delays = free_mib(), random.Random(17)
    with scene(rig, 2 + OVERHEAD_GIB) as it:
        # Its neighbour is no PyTorch program, which would take far longer to start than to swap.
        [survivor], vgpu, hold = it.tenants(["plain"], 2), it.vgpu(), f"hold {2 << 30}"
        victim = vgpu.tenant()
        for _ in range(100):
            victim.ask(hold)
            it.check(survivor)
        for _ in range(50):
            victim.ask(hold)
            time.sleep(0.2)
            worker = max(it.on_card().items(), key=lambda process: process[1])[0]
            survivor.send("check")
            time.sleep(delays.uniform(0, 0.06))
            os.kill(worker, signal.SIGKILL)
            if it.answer(survivor) != "True":
                raise Failure("a neighbour's death changed a tenant's memory")
            victim.child.finish(20)
            victim = vgpu.tenant()
    with contextlib.suppress(Failure):
        wait_until(lambda: free_mib()[0] >= before[0], rig.limit(10), "")
    card, host = (was - now for was, now in zip(before, free_mib(), strict=True))
    yield Figure("MiB that the card has lost after 200 swaps and 50 kills", card, most=0)
    # A host's free memory is never quite still. One tenant's swap space is eight times this.
    yield Figure("MiB that the host has lost", host, most=256)


CHECKS: dict[str, Callable[[Rig], Iterator[Figure]]] = {
    check.__name__: check for check in (answers, wakes, parking, decoding, leaks)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*CHECKS], help=f"any of: {', '.join(CHECKS)}")
    add_options(parser)
    parser.set_defaults(time_limit=900)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    is_met = True
    with open_rig(options) as rig:
        pynvml.nvmlInit()
        print(f"{rig.gpu.name}\n\n| Figure | Measured | Limit |\n|---|--:|---|")
        for name in options.names:
            try:
                for figure in CHECKS[name](rig):
                    verdict = figure.verdict()
                    print(f"| {figure.name} | {figure.value:.3g} | {verdict} |", flush=True)
                    is_met &= figure.is_met()
            except Failure as failure:
                print(f"{name} failed: {failure}", file=sys.stderr)
                is_met = False
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
