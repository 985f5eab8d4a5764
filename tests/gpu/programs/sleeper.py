"""A tenant that holds `GIB` of memory in the way that `KIND` names, and obeys lines of its input.

| Line | Answer |
|---|---|
| `check` | Whether all of its memory is as it left it. It then changes all of it |
| `touch` | The seconds that one small kernel takes, with any wake |
| `work SECONDS` | Steps a second |
| `fill` | Nothing, once it has held all that is left of its quota for a moment |
| `copy` | The seconds that its memory takes to go to the host and to come from it, at once |
| `checkpoint` | The seconds of NVIDIA's checkpoint, and of the restore |
"""

import ctypes
import os
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

KIND, GIB = sys.argv[1], int(sys.argv[2])
ALLOCATORS = {"expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}
if KIND in ALLOCATORS:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[KIND]

# It reads that variable as it loads.
import torch

WORDS = 1 << 26


def add_one(pieces):
    for piece in pieces:
        piece.add_(1)


def sibling(pieces, connection):
    while connection.recv():
        add_one(pieces)
        torch.cuda.synchronize()
        connection.send(True)


def through_sibling(pieces):
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=sibling, args=(pieces, theirs), daemon=True).start()

    def step():
        torch.cuda.synchronize()
        ours.send(True)
        ours.recv()

    return step


def through_graph(pieces):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add_one(pieces)
    return graph.replay


def through_texture(pieces):
    """The one that is added comes from an array, which leaves the card only by parking."""
    import cupy
    from cupy.cuda import runtime, texture

    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindSigned)
    array = texture.CUDAarray(channel, 1024, 1024)
    array.copy_from(cupy.ones((1024, 1024), dtype=cupy.int32))
    resource = texture.ResourceDescriptor(runtime.cudaResourceTypeArray, cuArr=array)
    sampling = texture.TextureDescriptor(readMode=runtime.cudaReadModeElementType)
    ones = texture.TextureObject(resource, sampling)
    source = """extern "C" __global__ void add(int *words, cudaTextureObject_t ones) {
        words[blockIdx.x * 1024 + threadIdx.x] += tex2D<int>(ones, threadIdx.x, blockIdx.x % 1024);
    }"""
    add = cupy.RawKernel(source, "add")
    return lambda: [add((WORDS // 1024,), (1024,), (cupy.asarray(it), ones)) for it in pieces]


def beside_jpeg(pieces):
    """It keeps nvJPEG's hardware decoder from one step to the next, or makes one for each."""
    jpeg = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("jpeg.py")))
    picture, kept = jpeg.Picture(0, (640, 480)), []

    def step():
        if not kept:
            handle = jpeg.create("CreateEx", jpeg.HARDWARE, None, None, 0)
            kept.extend([handle, jpeg.create("JpegStateCreate", handle)])
        picture.room.zero_()
        jpeg.decode_batch(*kept, [picture], jpeg.RGBI)
        picture.require_likeness()
        if KIND == "jpeg":
            jpeg.call("JpegStateDestroy", kept.pop())
            jpeg.call("Destroy", kept.pop())
        add_one(pieces)

    return step


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def copy_both_ways(pieces):
    pinned = [torch.empty(WORDS, dtype=torch.int32, pin_memory=True) for _ in range(2)]
    out, back, target = torch.cuda.Stream(), torch.cuda.Stream(), torch.empty_like(pieces[0])

    def copy():
        for piece in pieces:
            with torch.cuda.stream(out):
                pinned[0].copy_(piece, non_blocking=True)
            with torch.cuda.stream(back):
                target.copy_(pinned[1], non_blocking=True)
        torch.cuda.synchronize()

    return min(timed(copy) for _ in range(3))


def checkpoint():
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(*steps):
        for step in steps:
            function = getattr(cuda, f"cuCheckpointProcess{step}")
            if status := function(os.getpid(), ctypes.create_string_buffer(128)):
                sys.exit(f"{step} failed with {status}")

    return timed(lambda: call("Lock", "Checkpoint")), timed(lambda: call("Restore", "Unlock"))


def main():
    base = torch.arange(WORDS, dtype=torch.int32, device="cuda")
    pieces = [base + index for index in range(4 * GIB - 1)]
    ways = {
        "graph": through_graph,
        "shared": through_sibling,
        "texture": through_texture,
        "jpeg": beside_jpeg,
        "decoder": beside_jpeg,
    }
    step = ways[KIND](pieces) if KIND in ways else lambda: add_one(pieces)
    weights, out = (torch.randn((4096, 4096), device="cuda", dtype=torch.bfloat16) for _ in "ab")

    def work():
        return float([torch.mm(weights, weights, out=out) for _ in range(20)][-1][0, 0])

    steps = 0
    work()
    print("#", flush=True)
    for order, *numbers in map(str.split, sys.stdin):
        answer = []
        if order == "check":
            right = (bool((it - base == index + steps).all()) for index, it in enumerate(pieces))
            answer = [all(right)]
            step()
            steps += 1
        elif order == "touch":
            answer = [timed(lambda: int(base[1] + 1))]
        elif order == "work":
            began, count = time.monotonic(), 0
            while (elapsed := time.monotonic() - began) < float(numbers[0]):
                work()
                count += 1
            answer = [count / elapsed]
        elif order == "fill":
            torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
        else:
            answer = checkpoint() if order == "checkpoint" else [copy_both_ways(pieces)]
        print("#", *answer, flush=True)


if __name__ == "__main__":
    main()
