"""The PersistentKernel class. Each layer checks its arguments here, and step.py records it."""

import importlib
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

from fata._abi import MAX_RANKS
from fata._dtypes import DType, bfloat16, checked_dtype, convert_dtype_to_torch_type
from fata._graph.call.caller import is_of
from fata._library import InvalidError, UnsupportedError
from fata._mirage.persistent.activations import PartialArgmax
from fata._mirage.persistent.settings import (
    MetaTensors,
    checked_end_ids,
    checked_meta_tensors,
    checked_rows,
    describe,
)
from fata._mirage.persistent.step import Pair, Step
from fata._mirage.persistent.task_graph import TaskGraph
from fata._mirage.persistent.tensors import Buffer, Checks

if TYPE_CHECKING:
    from fata._mirage.persistent.loop import Loop

IO_CATEGORIES = ("cuda_tensor", "nvshmem_tensor")

# Mirage's grid_dim or block_dim. The compiler chooses its own.
Hint = Sequence[int] | None


def get_configurations_from_gpu(rank: int) -> tuple[int, int]:
    """The numbers of workers and schedulers: one worker for each SM, and no scheduler."""
    cuda = importlib.import_module("torch").cuda
    return (cuda.get_device_properties(rank).multi_processor_count if cuda.is_available() else 1), 0


def both_or_neither(check: Checks, **tensors: Buffer | None) -> Pair | None:
    first, second = tensors.values()
    if (first is None) != (second is None):
        raise check.fail(f"{' and '.join(tensors)} must both be given, or both be None")
    return None if first is None or second is None else (first, second)


class PersistentKernel:
    """A decoder that is built layer by layer, and runs as one kernel that loops over tokens.

    `meta_tensors` is `[step, tokens]`. The kernel runs on the device of `tokens`, which is the CPU
    or a GPU. docs/python.md has the rules."""

    def __init__(
        self,
        world_size: int = 1,
        mpi_rank: int = 0,
        num_workers: int | None = None,
        num_local_schedulers: int | None = None,
        num_remote_schedulers: int | None = None,
        meta_tensors: MetaTensors = (),
        profiler_tensor: Any = None,
        eos_token_id: int | Iterable[int] | None = -1,
        *,
        mode: str | None = None,
        max_num_batched_tokens: int | None = None,
        max_num_batched_requests: int | None = None,
        max_seq_length: int | None = None,
        max_num_pages: int | None = None,
        page_size: int | None = None,
        trace_name: str | None = None,
        spec_decode_config: object = None,
        use_cutlass_kernel: object = None,
    ) -> None:
        if spec_decode_config is not None:
            raise UnsupportedError(
                "spec_decode_config is given, but a PersistentKernel has no drafts"
            )
        if not 0 <= mpi_rank < world_size:
            raise InvalidError(
                f"mpi_rank is {mpi_rank} and world_size is {world_size}, expected "
                "0 <= mpi_rank < world_size"
            )
        if world_size > MAX_RANKS:
            raise UnsupportedError(f"world_size is {world_size}, expected at most {MAX_RANKS}")
        self.world_size = world_size
        self.mpi_rank = mpi_rank
        self.trace_path: str | Path = f"{trace_name or 'fata_trace'}_{mpi_rank}.json"
        *self._meta_tensors, self._prompt_lengths = checked_meta_tensors(meta_tensors)
        requests, self._length = self._meta_tensors[1].shape
        if max_seq_length not in (None, self._length):
            raise InvalidError(f"max_seq_length is {max_seq_length}, but tokens has {self._length}")
        is_named = self._prompt_lengths is not None
        self._rows = checked_rows(requests, mode, is_named, max_num_batched_tokens)
        # Mirage's scripts read these back, for their grids.
        self.meta_tensors, self.num_workers = meta_tensors, num_workers
        self.max_num_batched_tokens, self.max_seq_length = self._rows, self._length
        self.max_num_batched_requests = max_num_batched_requests or requests
        self.max_num_pages, self.page_size = max_num_pages, page_size
        self._device = self._meta_tensors[1].device
        self._end_ids = checked_end_ids(eos_token_id)
        self._profiles = profiler_tensor is not None
        self._step = Step(requests, adds_residuals=mpi_rank == 0)
        self._tensor_count = 0
        self._loop: Loop | None = None
        self._finalized = False
        self.kn_graph = TaskGraph(self._step, self._device, world_size)

    def _checks(self, layer: str) -> Checks:
        if self._loop or self._finalized:
            state = "finalized" if self._finalized else "compiled"
            raise InvalidError(f"{layer}: the kernel is already {state}")
        return Checks(layer, self._step, self._device)

    def _buffer(
        self, check: Checks, name: str | None, dims: Iterable[SupportsIndex], dtype: DType
    ) -> Buffer:
        name = name or f"tensor_{self._tensor_count}"
        self._tensor_count += 1
        tensor = Buffer(self._step, name, tuple(map(operator.index, dims)), dtype)
        if any(extent < 1 for extent in tensor.dims):
            raise check.fail(f"{tensor} has an extent below 1")
        return tensor

    def attach_input(self, torch_tensor: Any, name: str | None = None) -> Buffer:
        """Uses the caller's tensor in place. If layers write it, it receives the last value."""
        check = self._checks("attach_input")
        if not is_of(torch_tensor, "torch", "Tensor"):
            raise TypeError(
                f"attach_input: {name or 'the tensor'} is of type {type(torch_tensor).__name__}, "
                "expected a PyTorch tensor"
            )
        dtype = DType.__members__.get(str(torch_tensor.dtype).removeprefix("torch."))
        if not dtype:
            raise check.fail(
                f"{name or 'the tensor'} is {describe(torch_tensor)}, expected one of the dtypes "
                f"{', '.join(DType.__members__)}"
            )
        tensor = self._buffer(check, name, torch_tensor.shape, dtype)
        # An alias keeps the memory alive even if the caller's tensor gets a new `.data`.
        tensor._memory = torch_tensor.detach()
        return tensor

    def new_tensor(
        self,
        dims: Iterable[SupportsIndex],
        strides: Sequence[int] | None = None,
        dtype: DType = bfloat16,
        name: str | None = None,
        io_category: str = "cuda_tensor",
    ) -> Buffer:
        """A tensor that only layers see. The compiler chooses whether and how it is stored."""
        check = self._checks("new_tensor")
        if io_category not in IO_CATEGORIES:
            raise check.fail(f"io_category is {io_category!r}, expected one of {IO_CATEGORIES}")
        return self._buffer(check, name, dims, checked_dtype(dtype))

    def fuse_tensors(
        self, inputs: Sequence[Buffer], fused_dim: int, num_groups: int, name: str | None = None
    ) -> Buffer:
        """Cuts each input into `num_groups` parts, and orders them group by group, with no copy."""
        check = self._checks("fuse_tensors")
        if fused_dim != 0:
            raise UnsupportedError(f"fuse_tensors: fused_dim is {fused_dim}, expected 0")
        if not inputs or operator.index(num_groups) < 1:
            raise check.fail(f"{len(inputs)} inputs in {num_groups} groups, expected 1 or more")
        for index, part in enumerate(inputs):
            role = f"input {index}"
            check.own(role, part)
            extent, *_ = check.read(role, part, ("rows", *inputs[0].dims[1:]))
            if extent % num_groups:
                raise check.fail(f"{role} is {part}, which has no {num_groups} equal groups")
            if part.dtype is not inputs[0].dtype:
                raise check.fail(f"{role} is {part}, expected the dtype {inputs[0].dtype.name}")
        dims = (sum(part.dims[0] for part in inputs), *inputs[0].dims[1:])
        fused = self._buffer(check, name, dims, inputs[0].dtype)
        fused._parts, fused._groups = tuple(inputs), num_groups
        return fused

    def shuffle_tensors(
        self, inputs: Sequence[Buffer], shuffled_dim: int, num_groups: int, name: str | None = None
    ) -> Buffer:
        return self.fuse_tensors(inputs, shuffled_dim, num_groups, name)

    def embed_layer(
        self,
        input: Buffer | None,
        weight: Buffer,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
        input_source: object = None,
    ) -> None:
        """Looks up each request's token at `step`. `input` is ignored."""
        check = self._checks("embed_layer")
        _, hidden = check.read("weight", weight, ("vocabulary", "hidden"))
        check.write("output", output, (self._rows, hidden), weight)
        self._step.embed(weight, output)

    def rmsnorm_layer(
        self,
        input: Buffer,
        weight: Buffer,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        check, step = self._checks("rmsnorm_layer"), self._step
        _, width = check.read("input", input, (self._rows, "features"))
        check.read("weight", weight, (width,))
        check.write("output", output, input.dims, input)
        step.write(output, weight.name, step.normed(step.rows_of(input), weight))

    def linear_layer(
        self,
        input: Buffer,
        weight: Buffer,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        check, step = self._checks("linear_layer"), self._step
        _, width = check.read("input", input, (self._rows, "features"))
        outputs, _ = check.read("weight", weight, ("outputs", width))
        check.write("output", output, (self._rows, outputs), input, weight)
        step.linear(step.rows_of(input), weight, output)

    def rmsnorm_linear_layer(
        self,
        input: Buffer,
        weight_norm: Buffer,
        weight_linear: Buffer,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        check, step = self._checks("rmsnorm_linear_layer"), self._step
        _, width = check.read("input", input, (self._rows, "features"))
        check.read("weight_norm", weight_norm, (width,))
        outputs, _ = check.read("weight_linear", weight_linear, ("outputs", width))
        check.write("output", output, (self._rows, outputs), input, weight_linear)
        step.linear(step.normed(step.rows_of(input), weight_norm), weight_linear, output)

    def attention_layer(
        self,
        input: Buffer,
        k_cache: Buffer,
        v_cache: Buffer,
        q_norm: Buffer | None,
        k_norm: Buffer | None,
        cos_pos_embed: Buffer | None,
        sin_pos_embed: Buffer | None,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        """`input` holds each KV head's queries, key and value in turn."""
        check = self._checks("attention_layer")
        cache_shape = ("requests", "positions", "KV heads", "head_dim")
        requests, _, kv_heads, head_dim = check.cache("k_cache", k_cache, cache_shape)
        check.cache("v_cache", v_cache, k_cache.dims)
        if k_cache is v_cache:
            raise check.fail(f"k_cache and v_cache are both {k_cache}")
        if requests < self._step.rows:
            raise check.fail(f"k_cache is {k_cache}, but tokens has {self._step.rows} requests")
        _, width = check.read("input", input, (self._rows, "features"))
        kv_width = kv_heads * head_dim
        if width % kv_width or width < 3 * kv_width:
            raise check.fail(
                f"input is {input}, expected (queries + 2) * {kv_width} features for {kv_heads} KV "
                f"heads of {head_dim}"
            )
        if norms := both_or_neither(check, q_norm=q_norm, k_norm=k_norm):
            check.read("q_norm", norms[0], (head_dim,))
            check.read("k_norm", norms[1], (head_dim,))
        tables = both_or_neither(check, cos_pos_embed=cos_pos_embed, sin_pos_embed=sin_pos_embed)
        if tables:
            check.read("cos_pos_embed", tables[0], ("positions", head_dim))
            check.read("sin_pos_embed", tables[1], ("positions", head_dim))
            if head_dim % 2:
                raise check.fail(f"head_dim is {head_dim}, but RoPE needs pairs")
        check.write("output", output, (self._rows, width - 2 * kv_width), *(tables or ()))
        self._step.attention(input, (k_cache, v_cache), norms, tables, output)

    def _dealt(self, check: Checks, role: str, pool: Buffer) -> Buffer:
        """The pool as a cache in which each request has a run of pages."""
        pages, size, *heads = check.cache(
            role, pool, ("pages", "page_size", "KV heads", "head_dim")
        )
        requests, each = self._step.rows, -(-self._length // size)
        if requests * each > pages:
            raise check.fail(
                f"{role} is {pool}, but {requests} requests of {self._length} tokens need "
                f"{requests * each} pages"
            )
        dims = (requests, each * size, *heads)
        return Buffer(
            self._step, pool.name, dims, pool.dtype, pool._memory[: requests * each].view(dims)
        )

    def paged_attention_layer(
        self,
        input: Buffer,
        k_cache: Buffer,
        v_cache: Buffer,
        q_norm: Buffer | None,
        k_norm: Buffer | None,
        cos_pos_embed: Buffer | None,
        sin_pos_embed: Buffer | None,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        check = self._checks("paged_attention_layer")
        if k_cache is v_cache:
            raise check.fail(f"k_cache and v_cache are both {k_cache}")
        keys, values = (
            self._dealt(check, "k_cache", k_cache),
            self._dealt(check, "v_cache", v_cache),
        )
        self.attention_layer(
            input, keys, values, q_norm, k_norm, cos_pos_embed, sin_pos_embed, output
        )
        k_cache._is_cache = v_cache._is_cache = True

    def silu_mul_layer(
        self, input: Buffer, output: Buffer, grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """`input` has grid_dim[0] groups, each a gate half and then an up half."""
        check = self._checks("silu_mul_layer")
        _, width = check.read("input", input, (self._rows, "features"))
        groups = operator.index(grid_dim[0]) if grid_dim else 1
        if groups < 1 or width % (2 * groups):
            raise check.fail(f"input is {input}, which has no {groups} groups of two halves")
        check.write("output", output, (self._rows, width // 2), input)
        self._step.write(output, input.name, self._step.gated(input, groups))

    def linear_with_residual_layer(
        self,
        input: Buffer,
        weight: Buffer,
        residual: Buffer,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        check, step = self._checks("linear_with_residual_layer"), self._step
        _, width = check.read("input", input, (self._rows, "features"))
        outputs, _ = check.read("weight", weight, ("outputs", width))
        check.read("residual", residual, (self._rows, outputs))
        check.write("output", output, residual.dims, input, weight, residual)
        step.linear_with_residual(step.rows_of(input), weight, residual, output)

    def silu_mul_linear_with_residual_layer(
        self,
        input: Buffer,
        weight: Buffer,
        residual: Buffer,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        """`input` is the gate half, then the up half."""
        check, step = self._checks("silu_mul_linear_with_residual_layer"), self._step
        outputs, width = check.read("weight", weight, ("outputs", "features"))
        check.read("input", input, (self._rows, 2 * width))
        check.read("residual", residual, (self._rows, outputs))
        check.write("output", output, residual.dims, input, weight, residual)
        step.linear_with_residual(step.gated(input), weight, residual, output)

    def allreduce_layer(
        self,
        input: Buffer,
        buffer: Buffer,
        output: Buffer,
        grid_dim: Hint = None,
        block_dim: Hint = None,
    ) -> None:
        """Sums over the ranks. The compiler has buffers of its own, so `buffer` is not touched."""
        check = self._checks("allreduce_layer")
        check.read("input", input, (self._rows, "features"))
        check.shaped("buffer", buffer, (self.world_size, *input.dims))
        check.write("output", output, input.dims, input)
        self._step.allreduce(input, output)

    def argmax_layer(
        self, input: Buffer, output: Buffer, grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """The kernel's last argmax gives the next tokens."""
        check = self._checks("argmax_layer")
        check.read("input", input, (self._rows, "vocabulary"))
        check.write("output", output, (self._rows, 1), integer=True)
        self._step.choose(self._step.best(input), output)

    def argmax_partial_layer(
        self, input: Buffer, output: Pair, grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """Splits each row, and writes each split's largest value and its index within the split."""
        check = self._checks("argmax_partial_layer")
        check.read("input", input, (self._rows, "vocabulary"))
        values, indices = check.pair("output", output)
        check.write("output[0]", values, (self._rows, "splits"), input)
        check.write("output[1]", indices, values.dims, integer=True)
        self._step.partial_argmax(input, values, indices)

    def argmax_reduce_layer(
        self, input: Pair, output: Buffer, grid_dim: Hint = None, block_dim: Hint = None
    ) -> None:
        """Takes the pair that an argmax_partial_layer has written."""
        check = self._checks("argmax_reduce_layer")
        values, indices = check.pair("input", input)
        check.read("input[0]", values, (self._rows, "splits"))
        check.read("input[1]", indices, values.dims, integer=True)
        first, second = values._written, indices._written
        if not (isinstance(first, PartialArgmax) and isinstance(second, PartialArgmax)) or (
            first.best != second.best
        ):
            raise check.fail(f"{values} and {indices} are not from one argmax_partial_layer")
        check.write("output", output, (self._rows, 1), integer=True)
        self._step.choose(first.best, output)

    def _memory_for(self, output: Buffer) -> Any:
        if output._memory is not None:
            return output._memory
        dtype = convert_dtype_to_torch_type(output.dtype)
        return self._meta_tensors[1].new_empty(output.dims, dtype=dtype)

    def _compiled(self) -> "Loop":
        if self._finalized:
            raise InvalidError("the kernel is finalized")
        if not self._loop:
            from fata._mirage.persistent.loop import Loop

            text, outputs = self._step.finish()
            if not outputs and not self._step.lengths and self.world_size == 1:
                raise InvalidError(
                    "the kernel has no result; add an argmax layer, or write an attached tensor"
                )
            memory = list(map(self._memory_for, outputs))
            self._loop = Loop(
                text,
                self._step.inputs,
                memory,
                self._meta_tensors,
                self._profiles,
                self.world_size,
                self.mpi_rank,
            )
        return self._loop

    def compile(self, output_dir: object = None) -> None:
        """Compiles now instead of at the first call. No layer can be added afterwards."""
        self._compiled()

    def __call__(self) -> None:
        """Decodes from `step` until every request has given the end-of-sequence id, or until the
        end of `tokens`, a cache or a RoPE table. Ctrl-C stops it after a whole iteration."""
        loop, step = self._compiled(), self._step
        writes_tokens = step.next_tokens is not None
        end = min([self._length - writes_tokens, *step.lengths])
        if self._prompt_lengths is None:
            iterations = loop.run(
                end=end,
                most_steps=end if writes_tokens and not self._profiles else 1,
                vocabulary=step.vocabulary,
                end_ids=self._end_ids,
                writes_tokens=writes_tokens,
            )
        elif writes_tokens:
            iterations = loop.run_prompts(
                self._prompt_lengths, end, self._profiles, step.vocabulary, self._end_ids
            )
        else:
            raise InvalidError("in the offline mode, the kernel needs an argmax layer")
        if self._profiles and iterations:
            Path(self.trace_path).write_bytes(loop.trace())

    def finalize(self) -> None:
        """Frees the compiled kernel now instead of at garbage collection."""
        self._finalized = True
        if self._loop:
            self._loop.close()
