"""emulated_launch.py KERNEL < SOURCE: runs a kernel as tests/emulator/samples.cuh describes.

It runs once on the default stream, and once from a graph. A process of its own is needed, since a
failed launch spoils the context.
"""

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p

COOPERATIVE, CLUSTER_SIZE, PROGRAMMATIC = 2, 4, 6


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("attribute_count", c_uint),
    )


cuda = ctypes.CDLL("libcuda.so.1")
try:
    nvrtc = ctypes.CDLL("libnvrtc.so.13")
except OSError:  # Beside a card.
    nvrtc = ctypes.CDLL("libnvrtc.so.12")


def call(name, *arguments):
    if result := getattr(cuda, name)(*arguments):
        text = c_char_p()
        cuda.cuGetErrorString(result, byref(text))
        sys.exit(f"{name}: {text.value.decode()}")


def make(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def compile_source(source, *options):
    program, size = c_void_p(), c_size_t()
    nvrtc.nvrtcCreateProgram(byref(program), source, b"sample.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
        nvrtc.nvrtcGetProgramLogSize(program, byref(size))
        log = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetProgramLog(program, log)
        sys.exit(f"it does not compile:\n{log.value.decode()}")
    nvrtc.nvrtcGetCUBINSize(program, byref(size))
    image = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, image)
    return image


def main():
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
    module = make("cuModuleLoadData", compile_source(sys.stdin.buffer.read()))
    kernel = make("cuModuleGetFunction", module, sys.argv[1].encode())
    counting = (c_uint * 1024)(*range(1024))
    memory = make("cuMemAlloc_v2", c_size_t(4096))
    call("cuMemcpyHtoDAsync_v2", memory, counting, c_size_t(4096), None)
    params = (c_void_p * 2)(ctypes.addressof(memory), ctypes.addressof(counting))
    attributes = (Attribute * 3)(
        (COOPERATIVE, 0, (1,)), (CLUSTER_SIZE, 0, (2, 1, 1)), (PROGRAMMATIC, 0, (1,))
    )
    config = Config((4, 1, 1), (64, 1, 1), 4096, None, attributes, 3)
    clusters = c_int()
    call("cuOccupancyMaxActiveClusters", byref(clusters), kernel, byref(config))
    assert clusters.value >= 2
    call("cuLaunchKernelEx", byref(config), kernel, params, None)

    config.stream = stream = make("cuStreamCreate", 1)
    graph = c_void_p()
    call("cuStreamBeginCapture_v2", stream, 1)
    call("cuLaunchKernelEx", byref(config), kernel, params, None)
    call("cuStreamEndCapture", stream, byref(graph))
    instance = make("cuGraphInstantiateWithFlags", graph, c_size_t(0))
    call("cuGraphDestroy", graph)
    ctypes.memset(counting, 0, 4096)  # The graph has its own parameters.
    begin, end, elapsed_ms = make("cuEventCreate", 0), make("cuEventCreate", 0), c_float()
    call("cuEventRecord", begin, stream)
    call("cuGraphLaunch", instance, stream)
    call("cuEventRecord", end, stream)
    call("cuEventSynchronize", end)
    call("cuEventElapsedTime", byref(elapsed_ms), begin, end)
    assert elapsed_ms.value > 0
    call("cuGraphExecDestroy", instance)


if __name__ == "__main__":
    main()
