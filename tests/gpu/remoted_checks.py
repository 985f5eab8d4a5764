"""What `vgpuctl run` promises beyond native behaviour."""

import os
import signal
import sys
import time

from checks import FEW_THREADS, Check, Trial
from processes import Child, Failure, Skipped, is_running, wait_until, worker_of
from rig import HIDE_GPU, PROGRAMS, Side
from values import result_row

GIB = 1 << 30


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def scripted(trial: Trial, name: str) -> list[str]:
    return trial.toolchain.driver_case(f"scripted.{name}")


def hidden_gpu_is_unreachable(trial: Trial) -> None:
    """The control for every remoted run: the same hiding, without vgpuctl, stops CUDA."""
    init = scripted(trial, "init")
    trial.run(Side.NATIVE, init).require_success()
    hidden = trial.run(Side.NATIVE, [*HIDE_GPU, *init])
    require("cuInit(0) gave" in hidden.stderr, f"cuInit did not fail: {hidden.describe()}")


def vendor_driver_is_not_loaded(trial: Trial) -> None:
    program = scripted(trial, "no_vendor_driver")
    control = trial.run(Side.NATIVE, program)
    require("vendor_mappings" in control.stderr, f"the native control {control.describe()}")
    trial.run(Side.REMOTED, program).require_success()


def unserved_call_is_named_once(trial: Trial) -> None:
    outcome = trial.run(Side.REMOTED, scripted(trial, "unserved_call")).require_success()
    times = outcome.stderr.count("cuGraphicsUnregisterResource")
    require(times == 1, f"the call was named {times} times; {outcome.describe()}")


def memory_limit_in_cuda(trial: Trial) -> None:
    trial.run(Side.REMOTED, scripted(trial, "memory_limit"), memory="4GiB").require_success()


def no_way_to_allocate_passes_the_limit(trial: Trial) -> None:
    program = scripted(trial, "every_way_to_allocate")
    outcome = trial.run(Side.REMOTED, program, memory="4GiB").require_success()
    require("out of sight" not in outcome.stderr, "the gate does not see this driver's allocations")


def memory_limit_in_nvml(trial: Trial) -> None:
    program = [sys.executable, str(PROGRAMS / "libraries.py"), "nvml_total"]
    outcome = trial.run(Side.REMOTED, program, memory="4GiB").require_success()
    total = result_row(outcome.stdout)["value"]
    require(total == 4 * GIB, f"NVML's total is {total} bytes, not 4 GiB")


def pytorch_survives_the_memory_limit(trial: Trial) -> None:
    program = [sys.executable, str(PROGRAMS / "pytorch.py"), "out_of_memory"]
    trial.run(Side.REMOTED, program, 120, FEW_THREADS, memory="4GiB").require_success()


def jpeg_buffers_keep_to_the_limit(trial: Trial) -> None:
    program = [sys.executable, str(PROGRAMS / "jpeg.py"), "hoard"]
    outcome = trial.run(Side.REMOTED, program, 120, FEW_THREADS, memory="4GiB").require_success()
    ends = result_row(outcome.stdout)["value"]
    if not isinstance(ends, list):
        raise Skipped(f"nvJPEG finds no hardware decoder, and gives {ends}")
    is_kept = all(8 <= count < 16 and code == 2 for count, code in ends)
    require(is_kept, f"buffers of 256 MiB ended with these counts and errors: {ends}")


def exit_status_is_passed_on(trial: Trial) -> None:
    program = ["sh", "-c", '"$@" && exit 42', "sh", *scripted(trial, "init")]
    outcome = trial.run(Side.REMOTED, program)
    require(outcome.status == 42, f"wanted 42, but it {outcome.describe()}")


def require_cuda_error(trial: Trial, puppet: Child) -> None:
    require(puppet.receive(trial.rig.limit(10)) != "0", "a call succeeded with no worker")
    puppet.finish(trial.rig.limit(10)).require_success()


def worker_dies_between_calls(trial: Trial) -> None:
    with trial.rig.start_with_worker(scripted(trial, "puppet")) as puppet:
        puppet.receive(trial.rig.limit(40))
        worker = worker_of(puppet.pid)
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: not is_running(worker), 20, "the worker outlived SIGKILL")
        # More than a ring holds, so the guest must notice while it waits for room.
        puppet.send("launch 1000000")
        require_cuda_error(trial, puppet)


def worker_dies_during_a_wait(trial: Trial) -> None:
    with trial.rig.start_with_worker(scripted(trial, "puppet")) as puppet:
        puppet.send("block 0")
        puppet.receive(trial.rig.limit(40), "blocking")
        # Long enough for the guest to go from spinning to sleeping.
        time.sleep(0.1)
        os.kill(worker_of(puppet.pid), signal.SIGKILL)
        require_cuda_error(trial, puppet)


def card_memory_used() -> int:
    import pynvml

    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(int(pynvml.nvmlDeviceGetMemoryInfo(card).used) for card in cards)


def killed_program_frees_its_memory(trial: Trial) -> None:
    # The shell outlives the program, so it is not the end of the whole run that cleans up.
    program = ["sh", "-c", '"$@"; read -r _; exit 0', "sh", *scripted(trial, "puppet")]
    with trial.rig.start_with_worker(program) as shell:
        pid = int(shell.receive(trial.rig.limit(40)))
        shell.send("allocate 4096")
        shell.receive(trial.rig.limit(40))
        worker, used = worker_of(shell.pid), card_memory_used()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(worker), 15, "the worker outlived its program")
        wait_until(lambda: card_memory_used() <= used - 4 * GIB, 15, "the memory is still in use")
        shell.finish(trial.rig.limit(10)).require_success()


def named(*checks: Check) -> list[tuple[str, Check]]:
    return [(f"run.{check.__name__}", check) for check in checks]


CONCURRENT = named(
    hidden_gpu_is_unreachable,
    vendor_driver_is_not_loaded,
    unserved_call_is_named_once,
    memory_limit_in_cuda,
    no_way_to_allocate_passes_the_limit,
    memory_limit_in_nvml,
    pytorch_survives_the_memory_limit,
    jpeg_buffers_keep_to_the_limit,
    exit_status_is_passed_on,
    worker_dies_between_calls,
    worker_dies_during_a_wait,
)
# These read the whole card's memory.
ALONE = named(killed_program_frees_its_memory)
