"""Usage: jpeg.py NAME

Decodes with nvJPEG's hardware decoder, and prints digests of the pixels for the comparison with a
native run. On a card without one, each prints nvJPEG's status instead.
"""

import ctypes
import io
import json
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p

import numpy
import torch
from PIL import Image

HARDWARE = 3
UNCHANGED, YUV, Y, RGB, BGR, RGBI, BGRI = range(7)
SIZES = [(640, 480), (33, 77), (1921, 1081), (256, 256), (4096, 3000)]
LIBRARY = ctypes.CDLL("libnvjpeg.so.13")


class Planes(ctypes.Structure):
    _fields_ = [("channels", c_void_p * 4), ("pitches", c_size_t * 4)]


def call(name, *arguments):
    code = getattr(LIBRARY, f"nvjpeg{name}")(*arguments)
    assert code == 0, f"{name} gave {code}"


def create(name, *arguments):
    call(name, *arguments, byref(made := c_void_p()))
    return made


class Picture:
    """A JPEG of smooth waves, and room on the card for its pixels in any format."""

    def __init__(self, seed, size, mode="RGB", **options):
        self.width, self.height = size
        rows, columns = numpy.mgrid[: self.height, : self.width]
        waves = [numpy.sin(rows / (19 + seed + it) + columns / (31 + 7 * it)) for it in range(3)]
        pixels = (numpy.stack(waves, axis=-1) * 100 + 128).astype(numpy.uint8)
        Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        self.data = file.getvalue()
        self.room = torch.zeros((3, self.height, 3 * self.width), dtype=torch.uint8, device="cuda")
        channels = tuple(plane.data_ptr() for plane in self.room)
        self.planes = Planes(channels, (3 * self.width,) * 3)
        torch.cuda.synchronize()

    def digest(self):
        """Of what the current stream has decoded. The room is then empty again."""
        digest = zlib.crc32(self.room.cpu().numpy())
        self.room.zero_()
        return digest

    def require_likeness(self):
        expected = numpy.asarray(Image.open(io.BytesIO(self.data)).convert("RGB"), numpy.int16)
        decoded = self.room[0].cpu().numpy().reshape(expected.shape)
        assert abs(decoded - expected).mean() < 3, "the pixels are not the picture's"


def pictures(seed=0):
    made = [Picture(seed + at, size, subsampling=at % 3) for at, size in enumerate(SIZES)]
    return [*made, Picture(seed, (500, 300), "L"), Picture(seed, (300, 500), optimize=True)]


def current_stream():
    return c_void_p(torch.cuda.current_stream().cuda_stream)


def decode_batch(handle, state, batch, output):
    call("DecodeBatchedInitialize", handle, state, len(batch), 1, output)
    kinds = c_char_p, c_size_t, Planes
    columns = zip(*((it.data, len(it.data), it.planes) for it in batch), strict=True)
    arrays = [(kind * len(batch))(*column) for kind, column in zip(kinds, columns, strict=True)]
    call("DecodeBatched", handle, state, *arrays, current_stream())


def engines(handle):
    call("GetHardwareDecoderInfo", handle, byref(count := c_uint()), byref(cores := c_uint()))
    return count.value, cores.value


def batched(handle):
    state, batch, digests = create("JpegStateCreate", handle), pictures(), []
    for output in RGBI, BGRI, RGB, BGR, Y, YUV, UNCHANGED:
        decode_batch(handle, state, batch, output)
        if output == RGBI:
            for picture in batch:
                picture.require_likeness()
        digests.append([picture.digest() for picture in batch])
    call("JpegStateDestroy", state)
    return digests


def single(handle):
    """One picture at a time, also scaled and cut."""
    decoder = create("DecoderCreate", handle, HARDWARE)
    state = create("DecoderStateCreate", handle, decoder)
    call("StateAttachPinnedBuffer", state, create("BufferPinnedCreate", handle, None))
    call("StateAttachDeviceBuffer", state, create("BufferDeviceCreate", handle, None))
    parsed, digests = create("JpegStreamCreate", handle), []
    settings = [("ScaleFactor", 0), ("ScaleFactor", 1), ("ROI", 8, 16, 20, 40)]
    for picture in pictures():
        call("JpegStreamParse", handle, picture.data, c_size_t(len(picture.data)), 0, 0, parsed)
        for name, *values in settings:
            options = create("DecodeParamsCreate", handle)
            call("DecodeParamsSetOutputFormat", options, RGBI)
            call(f"DecodeParamsSet{name}", options, *values)
            arguments = parsed, byref(picture.planes), options, current_stream()
            code = LIBRARY.nvjpegDecodeJpeg(handle, decoder, state, *arguments)
            if values == [0]:
                picture.require_likeness()
            digests.append([code, picture.digest()])
    call("JpegStateDestroy", state)
    call("DecoderDestroy", decoder)
    return digests


def threads(handle):
    """Each has a stream of its own, and decodes again before its last batch has ended."""

    def decode(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            state = create("JpegStateCreate", handle)
            batches = [[Picture(seed + it, (320, 200 + it)) for it in range(10)] for _ in range(3)]
            for batch in batches * 2:
                decode_batch(handle, state, batch, RGBI)
            digests = [picture.digest() for batch in batches for picture in batch]
            call("JpegStateDestroy", state)
            return zlib.crc32(json.dumps(digests).encode())

    with ThreadPoolExecutor() as pool:
        return list(pool.map(decode, range(4)))


def damaged(handle):
    """A picture that is cut short must not harm the next."""
    state, (broken, whole) = create("JpegStateCreate", handle), pictures()[:2]
    broken.data = broken.data[: len(broken.data) // 2]
    try:
        decode_batch(handle, state, [broken], RGBI)
        outcome = "decoded"
    except AssertionError as error:
        outcome = str(error)
    torch.cuda.synchronize()
    decode_batch(handle, create("JpegStateCreate", handle), [whole], RGBI)
    whole.require_likeness()
    return outcome, whole.digest()


def torchvision(_):
    from torchvision.io import decode_jpeg

    files = [torch.frombuffer(bytearray(it.data), dtype=torch.uint8) for it in pictures()]
    return [zlib.crc32(it.cpu().numpy()) for it in decode_jpeg(files, device="cuda")]


def hoard(_):
    """Takes up to 24 buffers of 256 MiB of each kind, as nvJPEG does, and says how that ended."""
    table = (ctypes.CFUNCTYPE(c_uint, *[c_void_p] * 5) * 32)()
    ctypes.CDLL("libnvcuvid.so.1")["__std_2U4S4U_X08"](table)
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(byref(context := c_void_p()))
    decoder, made, ends = c_void_p(), c_void_p(), []
    assert table[1](byref(decoder), 1, 0, 0, context) == 0
    # The slots that make a bitstream and a surface. The next of each destroys it.
    for slot, shape in (4, (256 << 20, 0, 0)), (7, (0x80, 8192, 8192)):
        held, code = [], 0
        while len(held) < 24 and not (code := table[slot](decoder, byref(made), *shape)):
            held.append(made.value)
        assert not any(table[slot + 1](decoder, it, 0, 0, 0) for it in held)
        ends.append((len(held), code))
    return ends


def main(name):
    programs = engines, batched, single, threads, damaged, torchvision, hoard
    program = {it.__name__: it for it in programs}
    torch.cuda.synchronize()
    value = LIBRARY.nvjpegCreateEx(HARDWARE, None, None, 0, byref(handle := c_void_p()))
    if value == 0:
        value = program[name](handle)
        call("Destroy", handle)
    print(json.dumps({"value": value}))


if __name__ == "__main__":
    main(sys.argv[1])
