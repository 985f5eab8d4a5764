"""Measures how tenants divide one card's time, beside the limits. Exits 1 on a miss."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rig import add_options, open_rig
from tenants import (
    COPIES,
    GRAPHS,
    LONG,
    SHORT,
    SharedCard,
    Tenant,
    TenantTools,
    Work,
    end,
    rates,
    round_seconds,
    shared_card,
)

WORKS = (SHORT, LONG, GRAPHS)
POINTS = 2
LEAST_TOTAL = 90
LEAST_LONE_SPEED = 97
SETTLING_SECONDS = 0.3
# What a crowd queues at its start is a debt, which takes this long to run and to be repaid.
CROWD_SETTLING_SECONDS = 4


@dataclass(frozen=True)
class Row:
    what: str
    found: str
    is_met: bool


@dataclass
class Meter:
    round_seconds: float
    seconds: float

    def rates(
        self,
        loads: Sequence[tuple[Tenant, Work]],
        part: float = 1,
        settling: float = SETTLING_SECONDS,
    ) -> list[float]:
        tenants = [tenant for tenant, _ in loads]
        for tenant, work in loads:
            tenant.begin(work, self.round_seconds)
        time.sleep(settling)
        found = rates(tenants, self.seconds * part)
        end(tenants)
        return found


def split(what: str, large: float, small: float) -> Row:
    """Both are fractions of what one tenant does alone."""
    part, total = 100 * large / (large + small), 100 * (large + small)
    found = f"{part:.1f}:{100 - part:.1f}, total {total:.1f}%"
    return Row(what, found, abs(part - 70) <= POINTS and total >= LEAST_TOTAL)


def measure(card: SharedCard, seconds: float, long_kernel: float) -> Iterator[Row]:
    native = card.native_tenant()
    meter = Meter(round_seconds(native), seconds)
    large_vgpu = card.vgpu("--share", "70%")
    large = large_vgpu.tenant()
    alone = {}
    for work in (*WORKS, COPIES):
        [natively], [alone[work]] = (meter.rates([(it, work)], 0.4) for it in (native, large))
        percent = 100 * alone[work] / natively
        found = f"{percent:.1f}% of native, {1e6 / alone[work]:.1f} µs a kernel"
        yield Row(f"alone: {work.name}", found, percent >= LEAST_LONE_SPEED)

    small_vgpu = card.vgpu("--share", "30%")
    small = small_vgpu.tenant()
    for first, second in itertools.product(WORKS, WORKS):
        one, other = meter.rates([(large, first), (small, second)])
        yield split(
            f"70% {first.name}, 30% {second.name}", one / alone[first], other / alone[second]
        )

    for first in (LONG, COPIES):
        one, other = meter.rates([(large, first), (small, COPIES)])
        percent = 100 * one / alone[first]
        found = f"{percent:.1f}% and {100 * other / alone[COPIES]:.1f}% of their rates alone"
        is_met = percent >= (70 - POINTS) * LEAST_TOTAL / 100
        yield Row(f"70% {first.name}, 30% {COPIES.name}", found, is_met)

    small.begin_one_kernel(0.3 * long_kernel, meter.round_seconds)
    start = time.monotonic()
    large.begin(LONG, meter.round_seconds)
    time.sleep(SETTLING_SECONDS)
    one, other = rates([large, small], 0.9 * long_kernel)
    end([small], long_kernel)
    what = f"70% {LONG.name}, 30% one right kernel of {time.monotonic() - start:.0f} s"
    end([large])
    yield split(what, one / alone[LONG], other / alone[LONG])

    crowd = [small, *small_vgpu.tenants(7)]
    for work in (SHORT, LONG):
        one, *others = meter.rates(
            [(large, work), *((it, work) for it in crowd)], 2, CROWD_SETTLING_SECONDS
        )
        row = split(
            f"70% one process, 30% eight: {work.name}", one / alone[work], sum(others) / alone[work]
        )
        yield Row(row.what, row.found, abs(100 * one / (one + sum(others)) - 70) <= POINTS)
    small_vgpu.remarks()
    large_vgpu.remarks()

    shares = {40: SHORT, 30: LONG, 20: GRAPHS, 10: SHORT}
    vgpus = [card.vgpu("--share", f"{share}%") for share in shares]
    loads = [(vgpu.tenant(), work) for vgpu, work in zip(vgpus, shares.values(), strict=True)]
    parts = [it / alone[work] for it, (_, work) in zip(meter.rates(loads), loads, strict=True)]
    percents = [100 * part / sum(parts) for part in parts]
    found = f"{':'.join(f'{it:.1f}' for it in percents)}, total {100 * sum(parts):.1f}%"
    is_met = all(abs(it - share) <= POINTS for it, share in zip(percents, shares, strict=True))
    yield Row("40:30:20:10", found, is_met)
    for vgpu in vgpus:
        vgpu.remarks()

    capped = card.vgpu("--share", "25%", "--no-burst").tenant()
    for work in WORKS:
        percent = 100 * meter.rates([(capped, work)])[0] / alone[work]
        yield Row(f"25% without burst: {work.name}", f"{percent:.1f}%", abs(percent - 25) <= POINTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    parser.add_argument("--long-kernel", type=float, default=60, metavar="SECONDS")
    add_options(parser)
    options = parser.parse_args()
    misses = 0
    with open_rig(options) as rig, shared_card(rig, TenantTools(rig)) as card:
        print(f"Shares on {rig.gpu.name}")
        for row in measure(card, options.seconds, options.long_kernel):
            print(f"{row.what:56} {row.found}{'' if row.is_met else '  MISS'}", flush=True)
            misses += not row.is_met
    return misses > 0


if __name__ == "__main__":
    sys.exit(main())
