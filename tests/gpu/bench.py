"""Measures remoted cost over native cost against the project's limits."""

import argparse
import json
import statistics
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import footprint
from processes import Failure
from rig import Rig, Side, add_options, open_rig
from timing import Measurement, measure
from toolchain import Toolchain

RATIO_LIMITS = {
    "matmul": 1.03,
    "resnet50_train": 1.03,
    "gpt2_train": 1.03,
    "graph_replay": 1.03,
    "upload_pinned": 1.03,
    "download_pinned": 1.03,
    "gpt2_decode": 1.00,
    "compiled": 1.00,
    "upload_pageable": 1.00,
    "launch": 0.85,
    "round_trip": 1.20,
    "startup": 1.25,
}
MEAN_LIMIT = 0.85
# Of each workload, over a vGPU that is not swappable.
SWAPPABLE_LIMIT = 1.03
FOOTPRINTS = {
    "idle_cpu": (footprint.idle_cpu_percent, "% of a core", 1.0),
    # A leak of one pointer for each launch would be eight times this.
    "worker_growth": (footprint.worker_growth_kib, "KiB over a million launches", 1024.0),
}


@dataclass
class Row:
    """A figure and its limit. For a workload, the figure is remoted over native cost."""

    name: str
    unit: str
    limit: float
    figure: float | None = None
    native: float | None = None
    remoted: float | None = None
    rounds: dict[Side, list[float]] = field(default_factory=dict)
    failure: str = ""

    def verdict(self) -> str:
        if self.failure or self.figure is None:
            return "failed"
        return "met" if self.figure <= self.limit else "missed"


def workload_row(measurement: Measurement, limit: float) -> Row:
    row = Row(measurement.name, measurement.unit, limit)
    row.failure = measurement.failure
    if all(measurement.costs.values()):
        row.native, row.remoted = map(measurement.median, Side)
        row.figure, row.rounds = measurement.ratio(), measurement.costs
    return row


def mean_row(workloads: list[Row]) -> Row:
    row = Row("geometric mean", f"of {len(workloads)} workloads", MEAN_LIMIT)
    ratios = [each.figure for each in workloads if each.figure and not each.failure]
    if len(ratios) == len(workloads):
        row.figure = statistics.geometric_mean(ratios)
    return row


def footprint_row(rig: Rig, name: str, program: Future[list[str]]) -> Row:
    measure_footprint, unit, limit = FOOTPRINTS[name]
    row = Row(name, unit, limit)
    try:
        with rig.start_with_worker(program.result()) as puppet:
            puppet.receive(rig.limit(40))
            row.figure = measure_footprint(rig, puppet)
    except (Failure, OSError) as failure:
        row.failure = str(failure)
    return row


def print_table(headings: list[str], rows: list[Row], with_costs: bool) -> None:
    lines = [[*headings, "At most", "Limit"], ["---"] * (len(headings) + 2)]
    for row in rows:
        figures = [row.native, row.remoted, row.figure] if with_costs else [row.figure]
        cells = ["" if figure is None else f"{figure:.3f}" for figure in figures]
        verdict = row.verdict() if row.verdict() == "met" else f"**{row.verdict()}**"
        lines.append([row.name, row.unit, *cells, f"{row.limit:.2f}", verdict])
    if rows:
        print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def parse_options() -> argparse.Namespace:
    known = [*RATIO_LIMITS, *FOOTPRINTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=known, help=f"any of: {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--fresh", action="store_true", help="new processes for every round")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    add_options(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such measurement: {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main() -> int:
    options = parse_options()
    names = [name for name in RATIO_LIMITS if name in options.names]
    footprint_names = [name for name in FOOTPRINTS if name in options.names]
    with open_rig(options) as rig, ThreadPoolExecutor() as pool:
        both = replace(rig, is_all_remoted=rig.is_swappable)
        ratios = [
            workload_row(it, SWAPPABLE_LIMIT if rig.is_swappable else RATIO_LIMITS[it.name])
            for it in measure(both, names, options.rounds, options.fresh)
        ]
        # Built only now, since a compiler would disturb the timing.
        footprints = []
        if footprint_names:
            puppet = pool.submit(Toolchain(rig).driver_case, "scripted.puppet")
            footprints = list(pool.map(lambda n: footprint_row(rig, n, puppet), footprint_names))
    # The mean's limit is for the whole set.
    if len(ratios) == len(RATIO_LIMITS) and not options.swappable:
        ratios.append(mean_row(ratios))

    rows = ratios + footprints
    for row in rows:
        if row.failure:
            print(f"{row.name} failed: {row.failure}", file=sys.stderr)
    print(f"{rig.gpu.name}, medians of {options.rounds} interleaved rounds")
    sides = ["Not swappable", "Swappable"] if options.swappable else ["Native", "Remoted"]
    print_table(["Workload", "Unit", *sides, "Ratio"], ratios, with_costs=True)
    print_table(["Footprint", "Unit", "Measured"], footprints, with_costs=False)
    if options.json:
        results = [{**asdict(row), "verdict": row.verdict()} for row in rows]
        report = {"gpu": rig.gpu.name, "rounds": options.rounds, "results": results}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return any(row.verdict() != "met" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
