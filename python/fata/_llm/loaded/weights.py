"""Reads a loaded model's parameters as external weights, and tells when they have changed."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fata._export.borrowing import stored_buffers
from fata._export.manifest import TYPE_NAMES
from fata._library import InvalidError, UnsupportedError
from fata._llm.loaded.adapters import LoraTerm, unwrap
from fata._llm.loaded.code_check import children_of

CHECKSUM_WORDS = 4096
# How many blocks of words one operation sums. A GPU needs few launches, while a CPU thread is
# faster if the intermediate products fit its cache.
GPU_CHECKSUMS, THREAD_CHECKSUMS = 2048, 16


class Source(NamedTuple):
    """What a weight is made of: its parts, each times its scale, joined along `axis`. The parts are
    aliases, which keep the memory alive even if a parameter gets a new `.data`."""

    parts: list[torch.Tensor]
    dtype: torch.dtype
    scales: list[float] | None = None
    axis: int = 0

    @property
    def serves_in_place(self) -> bool:
        return self.scales is None and self.parts[0].is_contiguous()

    def location(self) -> object:
        places = [(part.data_ptr(), part.stride(), kind_of(part)) for part in self.parts]
        return places, self.dtype, self.scales

    def copy(self, earlier: torch.Tensor | None) -> torch.Tensor:
        """Takes the memory of an earlier copy if it fits, so that no kernel is loaded again."""
        value = self.parts[0]
        if self.scales is not None:
            scaled = zip(self.parts, self.scales, strict=True)
            value = torch.cat([part.float() * scale for part, scale in scaled], self.axis)
        if earlier is None or kind_of(earlier) != (self.dtype, value.shape, value.device):
            earlier = value.new_empty(value.shape, dtype=self.dtype)
        return earlier.copy_(value)


Sources = dict[str, Source]


def kind_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.device


def read_sources(module: Any, prefix: str = "") -> Iterator[tuple[str, Source]]:
    """The weights under the names that they have with no adapter."""
    layer, terms = unwrap(prefix[:-1], module)
    for name, parameter in (layer._parameters | stored_buffers(layer)).items():
        if parameter is not None:
            yield prefix + name, Source([read_tensor(prefix + name, parameter)], parameter.dtype)
    if terms:
        yield from lora_sources(prefix, terms, layer.get_parameter("weight").dtype)
    for name, child in children_of(layer).items():
        yield from read_sources(child, f"{prefix}{name}.")


def lora_sources(
    prefix: str, terms: list[LoraTerm], dtype: torch.dtype
) -> Iterator[tuple[str, Source]]:
    """Several active adapters become one pair, whose rank is the sum of theirs."""
    a, b = f"{prefix}lora_A.weight", f"{prefix}lora_B.weight"
    scales = [term.scale for term in terms]
    yield a, Source([read_tensor(a, term.a.weight) for term in terms], dtype, [1.0] * len(terms))
    yield b, Source([read_tensor(b, term.b.weight) for term in terms], dtype, scales, axis=1)


def read_tensor(name: str, parameter: torch.Tensor) -> torch.Tensor:
    # Quantized and sharded weights are subclasses, whose memory is not their values.
    if (
        type(parameter) not in (torch.nn.Parameter, torch.Tensor)
        or parameter.layout != torch.strided
    ):
        kind = type(parameter).__name__ if parameter.layout == torch.strided else "sparse tensor"
        raise UnsupportedError(
            f"{name} is a {kind}, but Fata does not support quantized, sharded or sparse weights"
        )
    if parameter.dtype not in TYPE_NAMES:
        raise UnsupportedError(
            f"{name} is {parameter.dtype}; Fata supports bfloat16, float16 and float32, and no "
            "quantized weights"
        )
    if parameter.is_meta:
        raise InvalidError(f"{name} is on the meta device: it is offloaded, or was never loaded")
    if not parameter.untyped_storage().nbytes():
        raise InvalidError(f"the memory of {name} has been freed")
    return parameter.detach()


def common_device(sources: Sources) -> torch.device:
    names = {part.device: name for name in reversed(sources) for part in sources[name].parts}
    where = " and ".join(f"{name} is on {device}" for device, name in names.items())
    if len(names) > 1:
        raise UnsupportedError(f"{where}, but Fata runs a model on one device")
    device = next(iter(names), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{where}; Fata supports cpu and cuda")
    return device


@functools.cache
def checksum_factors(device: torch.device) -> torch.Tensor:
    draw = torch.Generator().manual_seed(0)
    factors = torch.randint(2**63 - 1, (CHECKSUM_WORDS,), generator=draw, device="cpu")
    return (factors | 1).to(device)


def checksums_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Sums each block's words with random odd factors, modulo 2^64. That misses a change to a block
    about once in 2^32 times at worst."""
    words = tensor.contiguous().view(-1).view(torch.int16)
    factors = checksum_factors(tensor.device)
    if len(words) % 2 == words.storage_offset() % 2 == words.data_ptr() % 4 == 0:
        words = words.view(torch.int32)
    at_once = GPU_CHECKSUMS if tensor.is_cuda else THREAD_CHECKSUMS * torch.get_num_threads()
    if rest := len(words) % CHECKSUM_WORDS:
        yield (words[:rest] * factors[:rest]).sum(0, keepdim=True)
    for blocks in torch.split(words[rest:].view(-1, CHECKSUM_WORDS), at_once):
        yield (blocks * factors).sum(1)


def checksums(sources: Sources, of_all: bool) -> bytes:
    """Checksums that reveal a change in place: of all weights, or only of those that are copied.
    PyTorch's version counters cannot replace them, since a write through `.data` does not bump
    those."""
    watched = (each for each in sources.values() if of_all or not each.serves_in_place)
    sums = [block for each in watched for part in each.parts for block in checksums_of(part)]
    if not sums:
        return b""
    joined = torch.cat(sums).cpu()
    return ctypes.string_at(joined.data_ptr(), joined.nbytes)
