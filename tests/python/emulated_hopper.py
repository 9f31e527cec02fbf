"""emulated_hopper.py [MISTAKE]...: runs tests/emulator/hopper_samples.cuh, and compares with NumPy.

It needs only the driver and NVRTC, so on an H100 it checks the emulator's reading of the
instructions against the card. It prints the cases that differ, and then a count. With arguments it
makes those mistakes instead, which only the emulator should be asked to do.
"""

import itertools
import os
import sys
from ctypes import addressof, byref, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from emulated_launch import CLUSTER_SIZE, Attribute, Config, call, compile_source, cuda, make

SAMPLES = Path(__file__).resolve().parents[1] / "emulator/hopper_samples.cuh"
SHARED_BYTES_ATTRIBUTE, IMAGE_BYTES, PIPELINE_BYTES = 8, 16384, 65536 + 32
TYPES = {"u8": (0, 1), "u16": (1, 2), "u32": (2, 4), "f16": (6, 2), "f32": (7, 4), "bf16": (9, 2)}
SPANS = 16, 32, 64, 128  # A span of 16 bytes is no swizzle.
MAJORS = "K_MAJOR", "MN_MAJOR"
FORMS = [("bf16", 136, a, b) for a in (*MAJORS, "REGISTERS") for b in MAJORS] + [
    ("bf16", 8, "K_MAJOR", "K_MAJOR"),
    ("bf16", 8, "REGISTERS", "MN_MAJOR"),
    ("bf16", 256, "K_MAJOR", "MN_MAJOR"),
    ("f16", 24, "MN_MAJOR", "K_MAJOR"),
    ("f16", 24, "REGISTERS", "MN_MAJOR"),
]
random = np.random.default_rng(0)

# ---- The source


def wgmma_overloads(kind, n):
    """With A as a descriptor, and in registers."""
    count = n // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    b, adds, a_major, b_major, *a = (f"%{count + i}" for i in range(8))
    fragments = ", ".join(f'"r"(a[{i}])' for i in range(4))
    return "".join(
        f"template <int A, int B> __device__ void wgmma_{kind}(float (&d)[{count}], {parameter}, "
        f'u64 b, int adds) {{ asm volatile("{{.reg .pred p; setp.ne.b32 p, {adds}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} {{{registers}}}, {operand}, "
        f'{b}, p, 1, 1, {majors};}}" : {outputs} : "l"(b), "r"(adds), "n"(A), "n"(B), {inputs}); }}'
        for parameter, operand, majors, inputs in [
            ("u64 a", a[0], f"{a_major}, {b_major}", '"l"(a)'),
            ("const u32 (&a)[4]", "{" + ", ".join(a) + "}", b_major, fragments),
        ]
    )


def name_of(form):
    return "_".join(map(str, form))


def source(forms):
    shapes = sorted({("bf16", 128), *(form[:2] for form in forms)})
    head = "typedef unsigned u32; typedef unsigned long long u64; "
    head += "".join(wgmma_overloads(*shape) for shape in shapes)
    tail = "".join("PRODUCT({}, wgmma_{}, {}, {}, {})\n".format(name_of(f), *f) for f in forms)
    return (head + SAMPLES.read_text() + tail).encode()


# ---- The device


def upload(array):
    array = np.ascontiguousarray(array)
    address = make("cuMemAlloc_v2", c_size_t(array.nbytes))
    call("cuMemcpyHtoDAsync_v2", address, array.ctypes, c_size_t(array.nbytes), None)
    call("cuCtxSynchronize")
    return address


def download(address, like):
    array = np.empty(like.shape, like.dtype)
    call("cuMemcpyDtoHAsync_v2", array.ctypes, address, c_size_t(array.nbytes), None)
    call("cuCtxSynchronize")
    return array


def launch(module, name, *arguments, threads, shared_bytes=0, grid=(1, 1, 1), cluster=1):
    """An argument is an address, or an array that is passed by value."""
    kernel = make("cuModuleGetFunction", module, name.encode())
    call("cuFuncSetAttribute", kernel, SHARED_BYTES_ATTRIBUTE, shared_bytes)
    places = [addressof(a) if isinstance(a, c_void_p) else a.ctypes.data for a in arguments]
    attributes = (Attribute * 1)((CLUSTER_SIZE, 0, (cluster, 1, 1)))
    config = Config(grid, (threads, 1, 1), shared_bytes, None, attributes, cluster > 1)
    call("cuLaunchKernelEx", byref(config), kernel, (c_void_p * len(places))(*places), None)
    call("cuCtxSynchronize")


def ints(*values):
    return np.array(values, np.int32)


def new_maps():
    room = np.zeros(4 * 128, np.uint8)
    return room[-room.ctypes.data % 128 :][: 3 * 128].reshape(3, 128)


def encode(out, address, kind, extents, strides, box, span):
    """The dimensions are innermost first, as the driver has them. Returns its result."""
    arrays = (c_uint64 * 6)(*extents), (c_uint64 * 6)(*strides), (c_uint * 6)(*box)
    modes = (c_uint * 6)(*[1] * 6), 0, SPANS.index(span), 0, 0
    return cuda.cuTensorMapEncodeTiled(
        out.ctypes, TYPES[kind][0], len(extents), address, *arrays, *modes
    )


def matrix_maps(*matrices):
    """Boxes of 64 x 64, from an address, rows and columns of bf16."""
    maps = new_maps()
    for out, (address, rows, columns) in zip(maps, matrices, strict=False):
        assert encode(out, address, "bf16", (columns, rows), [2 * columns], (64, 64), 128) == 0
    return maps


# ---- The cases. Each yields a name, what the kernel gave and what it should have.


def swizzle(offsets, span):
    line, chunk = offsets // 128, offsets % span // 16
    return offsets + 16 * ((chunk ^ line % (span // 16)) - chunk)


def narrow(values, kind):
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16)
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def copy_box(module, kind, extents, box, corner, span, offset):
    name = f"{kind} {extents}, box {box} at {corner}, span {span}, offset {offset}"
    size = TYPES[kind][1]
    # Rows are padded, so that a copy past the end of one shows.
    shape = (*extents[:0:-1], extents[0] * size // 16 * 16 + 32)
    tensor = random.integers(1, 256, shape, np.uint8)
    image = random.integers(1, 256, IMAGE_BYTES, np.uint8)
    # For each byte of the box, its place in the tensor and in the image.
    scale = np.array([*[1] * (len(box) - 1), size])[:, None]
    within = np.indices(np.array(box[::-1]) * scale[:, 0]).reshape(len(box), -1)
    at = within + np.array(corner[::-1])[:, None] * scale
    inside = ((at >= 0) & (at < np.array(extents[::-1])[:, None] * scale)).all(0)
    row, byte = np.divmod(np.arange(inside.size), box[0] * size)
    places = swizzle(offset + row * max(box[0] * size, span) + byte, span)

    maps, address = new_maps(), upload(tensor)
    assert encode(maps, address, kind, extents, tensor.strides[-2::-1], box, span) == 0
    arguments = ints(len(box), offset, inside.size, *corner, 0, 0, 0, 0), maps
    sizes = {"threads": 32, "shared_bytes": IMAGE_BYTES + 16}
    launch(module, "load_box", loaded := upload(image), *arguments, **sizes)
    expected = image.copy()
    expected[places] = 0
    expected[places[inside]] = tensor[tuple(at[:, inside])]
    yield f"load of {name}", download(loaded, image), expected
    if min(corner) >= 0:
        launch(module, "store_box", upload(image), *arguments, **sizes)
        # A store writes on to the end of a row's last 16 bytes.
        at_chunks = np.vstack([at[:-1], at[-1] // 16 * 16])
        stored = (at_chunks < np.array(extents[::-1])[:, None] * scale).all(0)
        tensor[tuple(at[:, stored])] = image[places[stored]]
        yield f"store of {name}", download(address, tensor), tensor


def boxes(module):
    for span in SPANS:
        width = span // 2
        for corner, offset in ((8, 3), 0), ((8, 3), 384), ((-8, -2), 1024), ((96, 30), 0):
            yield from copy_box(module, "bf16", (104, 40), (width, 20), corner, span, offset)
    for case in [
        ("u32", (100,), (64,), (48,), 16, 128),
        ("u8", (80, 9), (48, 5), (48, 6), 16, 0),
        ("u16", (64, 8), (64, 8), (64, 8), 128, 0),  # Wholly outside.
        ("f32", (40, 5, 6), (32, 3, 4), (16, 3, 1), 128, 0),
        ("f16", (32, 3, 4, 5), (32, 2, 3, 2), (0, 1, 2, 4), 64, 0),
        ("bf16", (16, 3, 2, 3, 4), (16, 2, 2, 3, 2), (0, 2, 0, 1, 1), 32, 0),
        ("bf16", (61, 8), (64, 8), (0, 0), 128, 0),  # Rows end inside a chunk.
        ("bf16", (64, 16), (32, 16), (0, 0), 128, 0),  # Rows are narrower than the swizzle.
    ]:
        yield from copy_box(module, *case)


def lay_out(image, start, bits, major, span, rows_first):
    """Puts bits[mn][64] in atoms of 8 rows, and returns the descriptors of the four steps."""
    stored = np.ascontiguousarray(bits.T if major == "MN_MAJOR" else bits).view(np.uint8)
    row, byte = np.indices(stored.shape)
    atom = 8 * span
    if rows_first:  # As boxes of the TMA lie.
        down, across = atom, atom * len(stored) // 8
    else:
        down, across = atom * -(-stored.shape[1] // span), atom
    offsets = row // 8 * down + row % 8 * span + byte // span * across + byte % span
    image[swizzle(start + offsets, span)] = stored
    if major == "MN_MAJOR":
        leading, stride = (across, down) if span > 16 else (down, across)
        starts = offsets[::16, 0]
    else:
        leading, stride = across if span == 16 else 16, down
        starts = offsets[0, ::32]
    fields = leading // 16 << 16 | stride // 16 << 32 | {16: 0, 32: 3, 64: 2, 128: 1}[span] << 62
    return [fields | (start + int(step)) // 16 for step in starts]


def products(module):
    for form, span, rows_first in itertools.product(FORMS, SPANS, (True, False)):
        kind, n, a_major, b_major = form
        a, b = random.integers(-9, 10, (64, 64)), random.integers(-9, 10, (n, 64))
        image = np.full(8192 + 128 * -(-n // 64) * 64, 255, np.uint8)
        steps = lay_out(image, 0, narrow(a, kind), a_major, span, rows_first)
        steps += lay_out(image, 8192, narrow(b, kind), b_major, span, rows_first)
        expected = (a @ b.T).astype(np.float32)
        out = upload(np.zeros_like(expected))
        inputs = upload(image), ints(image.size // 4), upload(narrow(a, kind))
        sizes = {"threads": 128, "shared_bytes": image.size}
        launch(module, name_of(form), out, *inputs, np.array(steps, np.uint64), **sizes)
        name = f"wgmma {kind} n{n}, A {a_major}, B {b_major}, span {span}, {rows_first=}"
        yield name, download(out, expected), expected


def pipeline(module, m=200, n=168, k=328, lag=1):
    """No extent is a multiple of the tile's. The sums are small enough to be exact in bf16."""
    a, b = (random.integers(-1, 2, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    expected = narrow(a @ b, "bf16")
    out = upload(np.ones_like(expected))
    a_at, b_at = upload(narrow(a, "bf16")), upload(narrow(b, "bf16"))
    maps = matrix_maps((a_at, m, k), (b_at, k, n), (out, m, n))
    sizes = {"threads": 256, "shared_bytes": PIPELINE_BYTES, "cluster": 2}
    grid = -(-m // 128) * 2, -(-n // 128), 1
    launch(module, "pipeline", ints(-(-k // 64)), ints(lag), maps, grid=grid, **sizes)
    yield "pipeline", download(out, expected), expected


def matrix_moves(module):
    tiles = random.integers(1, 65536, (4, 8, 8), np.uint16)
    expected = np.zeros((7, 4, 8, 8), np.uint16)
    out = upload(expected)
    launch(module, "move_matrices", out, upload(tiles), threads=32, shared_bytes=expected.nbytes)
    for i, count in enumerate([1, 2, 4, 1, 2, 4, 1]):
        expected[i, :count] = tiles[:count] if i < 3 else tiles[:count].transpose(0, 2, 1)
    yield "stmatrix and movmatrix", download(out, expected), expected


def tf32(module):
    a, b, c = (random.integers(1, 50, (rows, 8)).astype(np.float32) for rows in (16, 8, 16))
    noisy = [x.view(np.uint32) | random.integers(0, 1 << 13, x.shape, np.uint32) for x in (a, b)]
    launch(module, "multiply_tf32", out := upload(c), *map(upload, noisy), threads=32)
    yield "mma in tf32", download(out, c), a @ b + c


def refused_maps(_):
    maps, address = new_maps(), upload(np.zeros(4096, np.uint8))
    good = {"out": maps, "address": address, "kind": "bf16", "span": 16}
    good |= {"extents": (64, 8), "strides": [128], "box": (64, 8)}
    for change, is_refused in [
        ({"extents": (1 << 32, 1), "strides": [(1 << 40) - 16], "box": (256, 256)}, False),
        ({"strides": [16]}, False),
        ({"strides": [0]}, False),
        ({"out": maps[0, 32:]}, False),
        ({"address": c_void_p(address.value + 8)}, True),
        ({"extents": ()}, True),
        ({"extents": (64, 1, 1, 1, 1, 1), "box": (64, 1, 1, 1, 1, 1)}, True),
        ({"extents": (64, 0)}, True),
        ({"extents": (64, (1 << 32) + 1)}, True),
        ({"strides": [136]}, True),
        ({"strides": [1 << 40]}, True),
        ({"box": (64, 0)}, True),
        ({"box": (64, 257)}, True),
        ({"box": (12, 8)}, True),
        ({"span": 64}, True),
    ]:
        yield f"refusal of {change}", ints(encode(**good | change)), ints(is_refused)


def check(module):
    count = wrong = 0
    name = None
    groups = refused_maps, matrix_moves, tf32, products, pipeline, boxes
    try:
        for name, given, expected in itertools.chain(*(cases(module) for cases in groups)):
            places = np.argwhere(given != expected)
            count += 1
            if len(places):
                wrong += 1
                at = tuple(places[0].tolist())
                found = f"at {at} is {given[at]}, expected {expected[at]}"
                print(f"{name}: {len(places)} of {given.size} differ; {found}", flush=True)
    except SystemExit as failure:
        sys.exit(f"{failure}, in the case after: {name}")
    print(f"{wrong} of {count} cases differ")
    return wrong > 0


def make_mistake(module, which):
    if which == "early_release":
        next(pipeline(module, lag=0))
    else:
        maps = matrix_maps((upload(np.zeros((64, 64), np.uint16)), 64, 64))
        launch(module, which, maps, threads=128, shared_bytes=IMAGE_BYTES + 16)


def main(mistakes):
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
    options = b"--gpu-architecture=sm_90a", b"--std=c++17"
    module = make("cuModuleLoadData", compile_source(source([] if mistakes else FORMS), *options))
    for which in mistakes:
        # A failed launch spoils its process.
        if os.fork() == 0:
            print(f"== {which}", file=sys.stderr, flush=True)
            return make_mistake(module, which)
        os.wait()
    return not mistakes and check(module)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
