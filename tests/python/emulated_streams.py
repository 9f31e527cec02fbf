"""emulated_streams.py SCENARIO < SOURCE: launches on several streams of two emulated devices."""

import ctypes
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

from emulated_launch import call, compile_source, cuda, make

INVALID_HANDLE, NOT_READY, ALREADY_ENABLED = 400, 600, 704
SHARED_BYTES_ATTRIBUTE, WHOLE_SM_BYTES, SMS = 8, 200_000, 8
WORD = c_size_t(4)


class Rank:
    """A stream and a word of memory on a device."""

    def __init__(self, device):
        self.context = make("cuDevicePrimaryCtxRetain", device)
        call("cuCtxSetCurrent", self.context)
        self.module = make("cuModuleLoadData", IMAGE)
        self.stream = make("cuStreamCreate", 1)
        self.event = make("cuEventCreate", 0)
        self.word = make("cuMemAlloc_v2", WORD)
        self.write(0)
        self.call("cuStreamSynchronize", self.stream)

    def call(self, name, *arguments):
        call("cuCtxSetCurrent", self.context)
        call(name, *arguments)

    def launch(self, name, *values, blocks=1):
        """Each block takes a whole SM."""
        kernel = c_void_p()
        self.call("cuModuleGetFunction", byref(kernel), self.module, name.encode())
        call("cuFuncSetAttribute", kernel, SHARED_BYTES_ATTRIBUTE, WHOLE_SM_BYTES)
        params = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = blocks, 1, 1, 32, 1, 1, WHOLE_SM_BYTES
        call("cuLaunchCooperativeKernel", kernel, *shape, self.stream, params)

    def write(self, value):
        source = c_uint(value)
        self.call("cuMemcpyHtoDAsync_v2", self.word, byref(source), WORD, self.stream)
        source.value = 12345  # Pageable memory is free again at once.

    def read(self):
        value = c_uint()
        self.call("cuMemcpyDtoHAsync_v2", byref(value), self.word, WORD, self.stream)
        return value.value


def exchange(a, b, blocks):
    a.launch("exchange", a.word, b.word, c_uint(5), blocks=blocks)
    assert cuda.cuStreamQuery(a.stream) == NOT_READY
    graph = c_void_p()
    b.call("cuStreamBeginCapture_v2", b.stream, 1)
    b.launch("exchange", b.word, a.word, c_uint(5), blocks=blocks)
    b.call("cuStreamEndCapture", b.stream, byref(graph))
    b.call("cuGraphLaunch", make("cuGraphInstantiateWithFlags", graph, c_size_t(0)), b.stream)
    assert (a.read(), b.read()) == (5, 5)


def peers():
    a, b = Rank(0), Rank(1)
    can = c_int()
    call("cuDeviceCanAccessPeer", byref(can), 0, 1)
    assert can.value
    a.call("cuCtxEnablePeerAccess", b.context, 0)
    b.call("cuCtxEnablePeerAccess", a.context, 0)
    assert cuda.cuCtxEnablePeerAccess(a.context, 0) == ALREADY_ENABLED
    return a, b


def contexts_keep_their_own(a, b):
    kernel = make("cuModuleGetFunction", a.module, b"count")
    params = (c_void_p * 1)(ctypes.addressof(a.word))
    for current, stream in (a, b.stream), (b, b.stream), (b, a.stream):
        call("cuCtxSetCurrent", current.context)
        result = cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, params, None)
        assert result == INVALID_HANDLE
    assert cuda.cuEventRecord(a.event, b.stream) == INVALID_HANDLE


def a_wait_is_for_the_last_record(a, b):
    gate = make("cuMemHostAlloc", WORD, 2)
    opened = c_uint.from_address(gate.value)
    opened.value = 0
    a.launch("exchange", gate, a.word, c_uint(1))
    a.write(7)
    a.call("cuEventRecord", a.event, a.stream)
    b.call("cuStreamWaitEvent", b.stream, a.event, 0)
    b.launch("copy_word", b.word, a.word)
    a.launch("exchange", gate, make("cuMemAlloc_v2", WORD), c_uint(2))
    a.call("cuEventRecord", a.event, a.stream)
    assert cuda.cuEventQuery(a.event) == NOT_READY
    opened.value = 1
    assert b.read() == 7
    assert cuda.cuEventQuery(a.event) == NOT_READY
    opened.value = 2
    call("cuEventSynchronize", a.event)


def a_late_thread_is_in_time(a, b):
    ready = threading.Event()

    def late():
        call("cuCtxSetCurrent", b.context)
        ready.set()
        time.sleep(0.05)
        b.launch("exchange", b.word, a.word, c_uint(3))

    threading.Thread(target=late).start()
    ready.wait()
    a.launch("exchange", a.word, b.word, c_uint(3))
    assert a.read() == 3


def is_stale_without_a_wait(a, b, value):
    a.write(value)
    b.launch("copy_word", b.word, a.word)
    return b.read() != a.read()


def passing():
    exchange(Rank(0), Rank(0), SMS // 2)
    a, b = peers()
    exchange(a, b, SMS)
    contexts_keep_their_own(a, b)
    a_wait_is_for_the_last_record(a, b)
    print("a missing wait shows:", any(is_stale_without_a_wait(a, b, i) for i in range(16)))
    a_late_thread_is_in_time(Rank(0), Rank(1))


def crowded():
    exchange(Rank(0), Rank(0), SMS // 2 + 1)


def plain_access():
    a = Rank(0)
    a.launch("copy_word", a.word, Rank(1).word)


def instruction():
    exchange(Rank(0), Rank(1), 1)


def atomic():
    a, b = peers()
    a.launch("count", b.word)


if __name__ == "__main__":
    call("cuInit", 0)
    IMAGE = compile_source(sys.stdin.buffer.read())
    globals()[sys.argv[1]]()
