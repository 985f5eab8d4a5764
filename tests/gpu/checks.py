"""Programs that run natively and remoted, and must come out the same."""

import difflib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from processes import Failure, Outcome, Skipped
from rig import PROGRAMS, Rig, Side
from toolchain import DRIVER_SOURCES, Toolchain
from values import require_same_value

# Slowest first, so that they do not finish last.
WORKLOADS = [
    "compiled",
    "gpt2_train",
    "gpt2_decode",
    "resnet50_train",
    "matmul",
    "upload_pageable",
    "upload_pinned",
    "download_pinned",
    "launch",
    "round_trip",
    "graph_replay",
    "startup",
]
PYTORCH_PROGRAMS = [
    "torch_compile",
    "nccl",
    "triton_tensor_maps",
    "attention",
    "recurrent",
    "data_loader",
    "shared_tensors",
    "profiler",
    "cudnn",
    "cusolver",
    "cusparse",
    "cufft",
    "cublas_fp32",
    "cublas_bf16",
    "cublaslt",
    "graphs",
    "expandable_segments",
    "malloc_async",
    "autograd_thread",
]
SKIPPED_STATUS = 77
# Many programs run at once, so none should start a thread for every core.
FEW_THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}


@dataclass
class Trial:
    """What one check runs with, and a record of all that it ran."""

    rig: Rig
    toolchain: Toolchain
    sides: Sequence[Side]
    outcomes: list[tuple[Side, Outcome]] = field(default_factory=list)

    def run(
        self,
        side: Side,
        program: Sequence[str],
        seconds: float = 40,
        variables: Mapping[str, str] | None = None,
        memory: str | None = None,
    ) -> Outcome:
        limit = self.rig.limit(seconds)
        with self.rig.start(side, program, variables, memory) as child:
            outcome = child.finish(limit)
        self.outcomes.append((side, outcome))
        return outcome

    def compare(
        self, program: Sequence[str], seconds: float, require_same: Callable[[str, str], None]
    ) -> None:
        with ThreadPoolExecutor() as pool:
            ran = list(pool.map(lambda s: self.run(s, program, seconds, FEW_THREADS), self.sides))
        if all(outcome.status == SKIPPED_STATUS for outcome in ran):
            raise Skipped(ran[0].stderr.strip())
        failed = [
            f"{s} {o.describe()}" for s, o in zip(self.sides, ran, strict=True) if o.status != 0
        ]
        if failed:
            raise Failure("\n".join(failed))
        if len(ran) == len(Side):
            require_same(ran[0].stdout, ran[1].stdout)


Check = Callable[[Trial], None]


def require_same_output(native: str, remoted: str) -> None:
    if native != remoted:
        changes = difflib.ndiff(native.splitlines(), remoted.splitlines())
        lines = (line for line in changes if line[0] in "+-")
        raise Failure("\n  ".join(["output differs (- native, + remoted)", *lines]))


def python_program(file: str, name: str, trial: Trial, *arguments: str) -> None:
    program = [sys.executable, str(PROGRAMS / file), name, *arguments]
    trial.compare(program, 120, partial(require_same_value, name))


def workload(name: str, trial: Trial) -> None:
    python_program(str(trial.rig.workloads), name, trial)


def nccl_two_ranks(trial: Trial) -> None:
    """Each remoted rank has a vGPU of its own."""

    def rank(side: Side, number: int) -> str:
        arguments = ["nccl_rank", str(number), str(trial.rig.scratch / f"nccl-store-{side}")]
        program = [sys.executable, str(PROGRAMS / "pytorch.py"), *arguments]
        return trial.run(side, program, 120, FEW_THREADS).require_success().stdout

    with ThreadPoolExecutor(4) as pool:
        ranks = [pool.submit(rank, side, number) for side in trial.sides for number in (0, 1)]
    for other in ranks[1:]:
        require_same_value("nccl", ranks[0].result(), other.result())


def older_runtime(release: str, trial: Trial) -> None:
    library, image = trial.toolchain.older_runtime(release), trial.toolchain.fatbin()
    python_program("libraries.py", "runtime", trial, str(library), release, str(image))


def static_runtime(relocatable: bool, trial: Trial) -> None:
    trial.compare(trial.toolchain.static_runtime(relocatable), 40, require_same_output)


def driver_case(name: str, trial: Trial) -> None:
    trial.compare(trial.toolchain.driver_case(name), 40, require_same_output)


def python_checks() -> Iterator[tuple[str, Check]]:
    yield "pytorch.nccl_two_ranks", nccl_two_ranks
    for name in ("jax", "cupy", "curand", "pynvml"):
        yield f"library.{name}", partial(python_program, "libraries.py", name)
    for name in ("engines", "batched", "single", "threads", "damaged", "torchvision"):
        yield f"jpeg.{name}", partial(python_program, "jpeg.py", name)
    for name in WORKLOADS:
        yield f"workload.{name}", partial(workload, name)
    for name in PYTORCH_PROGRAMS:
        yield f"pytorch.{name}", partial(python_program, "pytorch.py", name)


def small_checks() -> Iterator[tuple[str, Check]]:
    for release in ("11.8", "12.1", "12.9"):
        yield f"runtime.cuda_{release}", partial(older_runtime, release)
    yield "runtime.static", partial(static_runtime, False)
    # Relocatable device code comes in the second version of the fatbin wrapper.
    yield "runtime.static_relocatable", partial(static_runtime, True)
    for source in sorted(DRIVER_SOURCES.glob("*.cpp")):
        if source.stem != "scripted":
            for case in re.findall(r"^(?:BARE_)?CASE\((\w+)\)", source.read_text(), re.MULTILINE):
                name = f"{source.stem}.{case}"
                yield f"driver.{name}", partial(driver_case, name)
