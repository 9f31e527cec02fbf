"""Fata compiles language models and tensor programs into single GPU kernels."""

from fata import mpk
from fata import mpk as speculative
from fata._dtypes import bfloat16, convert_dtype_to_torch_type, float16, float32, int32, int64
from fata._export.export import export
from fata._library import DeviceError, FataError, InvalidError, UnsupportedError
from fata._llm.llm import LLM
from fata._llm.options import ChatOptions, Options
from fata._llm.reply import Logprobs, Reply, ToolCall
from fata._llm.tokenizer import Tokenizer
from fata._mirage.block_graph import new_threadblock_graph
from fata._mirage.kernel_graph import (
    equivalent,
    generate_cuda_program,
    new_kernel_graph,
    set_gpu_device_id,
    visualizer,
)
from fata._mirage.persistent.kernel import PersistentKernel, get_configurations_from_gpu
from fata._pickles import register_stored_names as _register_stored_names
from fata._torch.explain import explain

__all__ = [
    "LLM",
    "ChatOptions",
    "DeviceError",
    "FataError",
    "InvalidError",
    "Logprobs",
    "Options",
    "PersistentKernel",
    "Reply",
    "Tokenizer",
    "ToolCall",
    "UnsupportedError",
    "bfloat16",
    "convert_dtype_to_torch_type",
    "equivalent",
    "explain",
    "export",
    "float16",
    "float32",
    "generate_cuda_program",
    "get_configurations_from_gpu",
    "int32",
    "int64",
    "mpk",
    "new_kernel_graph",
    "new_threadblock_graph",
    "set_gpu_device_id",
    "speculative",
    "visualizer",
]

_register_stored_names()
