"""Checks that what one tenant of a card does cannot harm another."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checks import FEW_THREADS, Trial
from processes import Failure, is_running, wait_until, worker_of
from remoted_checks import card_memory_used, require
from rig import PROGRAMS, Side, add_options, open_rig
from suite import Result, attempt, print_summary
from tenants import (
    SHORT,
    SharedCard,
    Tenant,
    TenantTools,
    Vgpu,
    end,
    rates,
    round_seconds,
    shared_card,
)

GIB = 1 << 30
OUT_OF_MEMORY, UNAVAILABLE, ILLEGAL_ADDRESS = "2", "46", "700"
# The bounds that docs/security.md states.
DEBT_SECONDS, THEFT_SECONDS = 5, 3
SUPERVISOR_DEATHS = 20
CYCLES, CYCLES_AT_ONCE = 200, 8


def note(text: str) -> None:
    print(f"  {text}", flush=True)


@contextlib.contextmanager
def beside_a_neighbour(
    card: SharedCard, *options: str, driver: Path | None = None, shares: tuple[int, int] = (10, 90)
) -> Iterator[Vgpu]:
    """A vGPU with the first share of the card. The other's results must stay right, and keep coming."""
    neighbour = card.vgpu("--share", f"{shares[1]}%").tenant()
    neighbour.begin(SHORT, round_seconds(neighbour))
    [alone] = rates([neighbour], 0.3)
    found: list[float] = []
    is_over = False

    def watch() -> None:
        while not is_over or not found:
            found.append(100 * rates([neighbour], 1)[0] / alone)

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield card.vgpu("--share", f"{shares[0]}%", *options, driver=driver)
        finally:
            is_over = True
        watching.result()
    afterwards = 100 * rates([neighbour], 0.3)[0] / alone
    end([neighbour])
    note(f"the neighbour had {min(found):.0f}% in its worst second, and {afterwards:.0f}% after")
    require(min(found) > 0 and afterwards > 0, "the neighbour made no progress")


def status_of(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return dict(line.split(":\t", 1) for line in lines if ":\t" in line)


def worker_is_confined(card: SharedCard) -> None:
    vgpu = card.vgpu()
    vgpu.tenant()
    worker = worker_of(vgpu.run.pid)
    status = status_of(worker)
    broker = status_of(int(status["PPid"]))
    nodes = {str(it.readlink()) for it in Path(f"/proc/{worker}/fd").iterdir()}
    note(
        f"uid {status['Uid'].split()[0]}, {sorted(it for it in nodes if it.startswith('/dev/nv'))}"
    )
    remarks = vgpu.remarks()
    require(not remarks, f"this machine does not confine workers in full:\n{remarks}")
    for name, it in (("the worker", status), ("its broker", broker)):
        require(it["Seccomp"] == "2" and int(it["CapEff"], 16) == 0, f"{name} is not confined")


def quota_is_exhausted(card: SharedCard) -> None:
    with beside_a_neighbour(card, "--memory", "4GiB") as vgpu:
        before = card_memory_used()
        taken, *errors = vgpu.tenant().ask("exhaust").split()
        used = card_memory_used() - before
        note(f"it allocated {int(taken) >> 20} MiB, and the card lost {used >> 20} MiB")
        require(set(errors) == {OUT_OF_MEMORY}, f"taking more gave the errors {errors}")
        require(3 * GIB < int(taken) < used <= 4 * GIB + (16 << 20), "that is not its quota")
        with vgpu.start([card.tools.tenant()]) as second:
            error = second.receive(card.rig.limit(20))
        require(error == OUT_OF_MEMORY, f"a second process's context gave {error}")
        require("killed" not in (remarks := vgpu.remarks()), remarks)


def greed_takes_nothing_that_was_sold(card: SharedCard) -> None:
    import pynvml

    pynvml.nvmlInit()
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
    # The two quotas leave the card less than the neighbour is allocating, so any excess shows.
    neighbour = card.vgpu("--memory", f"{(memory.free - 4 * GIB >> 20) - 64}MiB").tenant()
    greedy = card.vgpu("--memory", "4GiB")
    program = card.tools.driver_case("scripted.every_way_to_allocate")
    neighbour.ask("limit", 60)
    with greedy.start(program) as child:
        child.finish(card.rig.limit(60)).require_success()
    times, failures = map(int, neighbour.ask("stop").split())
    note(f"the neighbour took the last of its quota {times} times, and failed {failures} times")
    require(times > 0 and failures == 0, "the neighbour could not have what it was sold")


def kernel_faults(card: SharedCard) -> None:
    with beside_a_neighbour(card) as vgpu:
        error = vgpu.tenant().ask("fault")
        require(error == ILLEGAL_ADDRESS, f"the fault gave {error}")


def require_killed(vgpu: Vgpu, tenant: Tenant, seconds: float, offence: str) -> None:
    start = time.monotonic()
    error = tenant.ask("spin", seconds)
    note(f"it was killed after {time.monotonic() - start:.1f} s, and got error {error}")
    remarks = vgpu.remarks()
    require(error != "0" and offence in remarks, f"the supervisor said: {remarks}")


def kernel_is_endless(card: SharedCard) -> None:
    with beside_a_neighbour(card) as vgpu, vgpu.start([card.tools.tenant()]) as spinner:
        spinner.receive(card.rig.limit(20))
        spinner.send("spin")
        time.sleep(3 * DEBT_SECONDS)
        outcome = spinner.finish(0)
        require(outcome.status is None, f"a long kernel ended with error {outcome.stdout}")


def worker_ignores_its_grants(card: SharedCard) -> None:
    # It keeps the slices that it was given, and with small ones takes a minute to reach the bound.
    with beside_a_neighbour(card, driver=card.tools.lying_driver(), shares=(60, 40)) as vgpu:
        require_killed(vgpu, vgpu.tenant(), 5 * THEFT_SECONDS, "out of turn")


def killed_in_a_copy(card: SharedCard) -> None:
    with beside_a_neighbour(card) as vgpu, vgpu.start([card.tools.tenant()]) as copier:
        copier.send("copy")
        copier.receive(card.rig.limit(20), "copying")
        time.sleep(0.5)


def handle_is_worthless_elsewhere(card: SharedCard) -> None:
    (exporter, sibling), stranger = card.vgpu().tenants(2), card.vgpu().tenant()
    order = f"import {exporter.ask('export')}"
    require(sibling.ask(order) == "0 1", "the vGPU's own other process cannot open the handle")
    guess = f"import {' '.join(['7'] * 64)}"
    given, guessed = stranger.ask(order), stranger.ask(guess)
    note(f"another vGPU gets {given!r} for the handle, and {guessed!r} for a guess")
    require(given == guessed and not given.startswith("0"), "another vGPU learns something of it")


def fresh_memory_is_blank(card: SharedCard) -> None:
    import pynvml

    painter, searcher = (card.vgpu().tenant() for _ in range(2))
    pynvml.nvmlInit()
    # Nearly the whole card, so that the second tenant must be given the first one's pages.
    size = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free - 2 * GIB
    size -= size % GIB
    require(int(painter.ask(f"paint {size}")) == size // 8, "the search cannot find the pattern")
    found = int(searcher.ask(f"search {size}"))
    note(f"{found} words of the pattern in {size // GIB} GiB")
    require(found == 0, "a tenant can read what another left")


def memory_returns_after_kills(card: SharedCard) -> None:
    before, vgpu = card_memory_used(), card.vgpu()

    def cycle(number: int) -> None:
        with vgpu.start([card.tools.tenant()]) as tenant:
            require(tenant.receive(card.rig.limit(60)) == "0", f"cycle {number} could not start")
            # It holds memory of both kinds by now, and dies idle, in kernels or in copies.
            tenant.send(["count", "begin 100000 0 20", "copy"][number % 3])
            tenant.receive(card.rig.limit(60))

    with ThreadPoolExecutor(CYCLES_AT_ONCE) as pool:
        list(pool.map(cycle, range(CYCLES)))
    wait_until(
        lambda: card_memory_used() <= before, 30, "the card has less free memory than before"
    )
    note(f"{before >> 20} MiB in use before {CYCLES} cycles, and {card_memory_used() >> 20} after")


def standby_goes_unnoticed(card: SharedCard) -> None:
    before, vgpu = card_memory_used(), card.vgpu("--memory", "4GiB")

    def await_standby() -> None:
        with vgpu.start([card.tools.tenant()]) as last:
            require(last.receive(card.rig.limit(20)) == "0", "a program could not start")
            worker = worker_of(vgpu.run.pid)
        wait_until(lambda: not is_running(worker), 10, "a worker outlived its program")
        wait_until(lambda: card_memory_used() > before + (256 << 20), 10, "no context was made")

    for case in ("primary_is_counted", "reset_frees_memory", "stack_per_thread"):
        program = card.tools.driver_case(f"contexts.{case}")
        await_standby()
        with vgpu.start(program) as child:
            child.finish(card.rig.limit(20)).require_success()
    await_standby()
    standby = worker_of(vgpu.run.pid)
    taken = int(vgpu.tenant().ask("exhaust").split()[0])
    require(worker_of(vgpu.run.pid) == standby, "the program did not get the standby")
    require(3 * GIB < taken < 4 * GIB, f"4 GiB gave {taken >> 20} MiB")


def supervisor_is_killed(card: SharedCard) -> None:
    vgpus = [card.vgpu("--share", share, "--memory", "4GiB") for share in ("70%", "30%")]
    tenants = [vgpu.tenant() for vgpu in vgpus]
    seconds = round_seconds(tenants[0])
    for tenant in tenants:
        tenant.begin(SHORT, seconds)

    def kill_supervisor() -> None:
        last = card.supervisor()
        if last is None:
            raise Failure("the card has no supervisor")
        os.kill(last, signal.SIGKILL)
        wait_until(lambda: card.supervisor() not in (None, last), 30, "no supervisor came back")

    for death in range(SUPERVISOR_DEATHS):
        kill_supervisor()
        # Every third dies while it is still taking up the vGPUs.
        if death % 3:
            require(min(rates(tenants, 0.6)) > 0, f"a tenant stood still after death {death}")
    time.sleep(3)
    larger, smaller = rates(tenants, 3)
    share = 100 * larger / (larger + smaller)
    end(tenants)
    taken = [int(tenant.ask("exhaust").split()[0]) for tenant in tenants]
    note(f"afterwards 70% gave {share:.1f}%, and 4 GiB gave {[it >> 20 for it in taken]} MiB")
    require(abs(share - 70) <= 3, "the shares no longer hold")
    require(all(3 * GIB < it < 4 * GIB for it in taken), "the quotas no longer hold")
    require(not any("killed" in vgpu.remarks() for vgpu in vgpus), "a worker was killed")


def broker_is_killed(card: SharedCard) -> None:
    vgpu = card.vgpu("--share", "10%")
    victim = vgpu.tenant()
    worker = worker_of(vgpu.run.pid)
    with beside_a_neighbour(card, shares=(10, 80)) as newcomer:
        os.kill(int(status_of(worker)["PPid"]), signal.SIGKILL)
        wait_until(lambda: not is_running(worker), 30, "the worker outlived its broker")
        error = victim.ask("fault")
        require(error == UNAVAILABLE, f"its program got the error {error}")
        tenant = newcomer.tenant()
        tenant.ask("begin 1000 0 20")
        end([tenant])


def nccl_between_vgpus(card: SharedCard) -> None:
    program = [sys.executable, str(PROGRAMS / "collectives.py")]
    store = str(card.rig.scratch / "collectives")
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            vgpu = card.vgpu("--share", "50%", "--memory", "8GiB")
            threads = [f"{name}={value}" for name, value in FEW_THREADS.items()]
            ranks.append(stack.enter_context(vgpu.start(["env", *threads, *program, rank, store])))
        outcomes = [rank.finish(card.rig.limit(60)) for rank in ranks]
    if failed := [outcome.describe() for outcome in outcomes if outcome.status != 0]:
        raise Failure("\n".join(failed))
    note(outcomes[0].stdout.strip())


CHECKS: list[Callable[[SharedCard], None]] = [
    worker_is_confined,
    quota_is_exhausted,
    greed_takes_nothing_that_was_sold,
    kernel_faults,
    killed_in_a_copy,
    kernel_is_endless,
    worker_ignores_its_grants,
    supervisor_is_killed,
    broker_is_killed,
    handle_is_worthless_elsewhere,
    fresh_memory_is_blank,
    nccl_between_vgpus,
    standby_goes_unnoticed,
    memory_returns_after_kills,
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the checks whose names contain one of these")
    add_options(parser)
    options = parser.parse_args()
    checks = [it for it in CHECKS if any(part in it.__name__ for part in options.names or [""])]
    if not checks:
        sys.exit(f"The checks are {', '.join(check.__name__ for check in CHECKS)}.")
    start = time.monotonic()
    with open_rig(options) as rig:
        tools = TenantTools(rig)

        def run(check: Callable[[SharedCard], None]) -> Result:
            def on_own_card(_: Trial) -> None:
                with shared_card(rig, tools) as card:
                    check(card)

            return attempt(check.__name__, on_own_card, Trial(rig, tools, [Side.REMOTED]))

        results = [run(check) for check in checks]
    print_summary(results, time.monotonic() - start)
    return any(result.verdict == "FAILED" for result in results)


if __name__ == "__main__":
    sys.exit(main())
