"""Usage: workloads.py [NAME...]

The PyTorch programs that remoting is measured on; with no name, lists them. Each prints a line of
JSON with its `cost` in `unit`, and a seeded `value` that remoting must not change.
"""

import itertools
import json
import random
import statistics
import sys
from functools import partial
from time import perf_counter

import torch
from torch.nn.functional import cross_entropy

GPU = "cuda"
MILLI, MICRO = 1e3, 1e6
FLOATS_IN_256_MIB = 64 * 1024 * 1024


def timed(step, steps: int, repeats: int = 5):
    """Runs batches of steps, the first only to warm up.

    Returns the median over the batches of the seconds for one step, and the last step's result.
    """

    def batch():
        torch.cuda.synchronize()
        began = perf_counter()
        for _ in range(steps):
            last = step()
        torch.cuda.synchronize()
        return (perf_counter() - began) / steps, last

    batch()
    durations = []
    while len(durations) < repeats:
        seconds, last = batch()
        durations.append(seconds)
    return statistics.median(durations), last


def startup():
    began = perf_counter()
    square = torch.rand((256, 256), device=GPU)
    total = float(torch.matmul(square, square).sum())
    return (perf_counter() - began) * MILLI, total


def launch():
    cells = torch.zeros(8, device=GPU)
    seconds = timed(lambda: cells.add_(1), steps=5000)[0]
    return seconds * MICRO, float(cells[0])


def round_trip():
    cell = torch.zeros(1, device=GPU)
    seconds, count = timed(lambda: cell.add_(1).item(), steps=1000)
    return seconds * MICRO, count


def transfer(*, pinned: bool, upload: bool):
    on_host = torch.rand(FLOATS_IN_256_MIB)
    if pinned:
        on_host = on_host.pin_memory()
    on_gpu = torch.rand(FLOATS_IN_256_MIB, device=GPU)
    copy = partial(on_gpu.copy_, on_host) if upload else partial(on_host.copy_, on_gpu)
    seconds, copied = timed(copy, steps=2, repeats=3)
    return seconds * MILLI, float(copied.double().sum())


def matmul():
    square = torch.randn((8192, 8192), dtype=torch.bfloat16, device=GPU)
    seconds, squared = timed(lambda: torch.matmul(square, square), steps=40)
    return seconds * MILLI, float(squared.float().abs().mean())


def train(model, forward, steps: int):
    """Plain SGD under bf16 autocast; the value is the last loss."""
    sgd = torch.optim.SGD(model.parameters(), lr=0.001)

    def descend():
        with torch.autocast(GPU, dtype=torch.bfloat16):
            loss = forward()
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        return loss.detach()

    seconds, last_loss = timed(descend, steps, repeats=3)
    return seconds * MILLI, float(last_loss)


def resnet50_train():
    from torchvision.models import resnet50

    batch = torch.randn((64, 3, 224, 224)).pin_memory()
    classes = torch.randint(1000, (64,), device=GPU)
    network = resnet50().to(GPU)

    def forward():
        return cross_entropy(network(batch.to(GPU, non_blocking=True)), classes)

    return train(network, forward, steps=8)


def untrained_gpt2():
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_implementation="eager")).to(
        GPU
    )


def gpt2_train():
    text = torch.randint(50000, (8, 512), device=GPU)
    network = untrained_gpt2()
    return train(network, lambda: network(text, labels=text).loss, steps=6)


def ragged_train():
    """No two steps have batches of the same shape."""
    text = torch.randint(50000, (4, 512), device=GPU)
    network = untrained_gpt2()
    lengths = itertools.cycle(random.Random(0).sample(range(32, 512), 480))

    def forward():
        batch = text[:, : next(lengths)].contiguous()
        return network(batch, labels=batch).loss

    return train(network, forward, steps=6)


def gpt2_decode():
    length = 32
    network = untrained_gpt2().to(torch.bfloat16).eval()
    opening = torch.randint(50000, (1, 32), device=GPU)

    def continue_greedily():
        return network.generate(
            opening, do_sample=False, min_new_tokens=length, max_new_tokens=length, pad_token_id=0
        )

    seconds, text = timed(continue_greedily, steps=1, repeats=3)
    return seconds / length * MILLI, int(text.sum())


def graph_replay():
    # So small a kernel's time varies by a sixth with where its bytes lie, so each has its own.
    rows = torch.zeros((100, 2560), device=GPU)[:, :8]
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        for cells in rows:
            cells.add_(1)
    seconds = timed(recording.replay, steps=300)[0]
    return seconds * MICRO, float(rows.sum())


def compiled():
    @torch.compile
    def peaks(rows):
        return torch.softmax(torch.sin(rows) * 2, dim=-1).amax(dim=-1).sum()

    noise = torch.randn((1024, 1024), device=GPU)
    seconds, total = timed(lambda: peaks(noise), steps=300)
    return seconds * MICRO, float(total)


WORKLOADS = {
    "startup": (startup, "ms until the first result"),
    "launch": (launch, "µs a small kernel"),
    "round_trip": (round_trip, "µs a kernel and its read-back"),
    "upload_pinned": (partial(transfer, pinned=True, upload=True), "ms for 256 MiB"),
    "download_pinned": (partial(transfer, pinned=True, upload=False), "ms for 256 MiB"),
    "upload_pageable": (partial(transfer, pinned=False, upload=True), "ms for 256 MiB"),
    "matmul": (matmul, "ms a bf16 product of side 8192"),
    "resnet50_train": (resnet50_train, "ms a step of 64 images"),
    "gpt2_train": (gpt2_train, "ms a step of 8 x 512 tokens"),
    "ragged_train": (ragged_train, "ms a step of 4 texts of a new length"),
    "gpt2_decode": (gpt2_decode, "ms a token"),
    "graph_replay": (graph_replay, "µs a graph of 100 kernels"),
    "compiled": (compiled, "µs a call"),
}


def main(names: list[str]) -> None:
    for name in names:
        program, unit = WORKLOADS[name]
        torch.manual_seed(0)
        cost, value = program()
        row = {"name": name, "cost": round(cost, 3), "unit": unit, "value": value}
        print(json.dumps(row), flush=True)
    if not names:
        print(*WORKLOADS, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
