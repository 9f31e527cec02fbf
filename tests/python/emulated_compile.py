"""emulated_compile.py FUNCTION:ARGUMENT:... ...: runs the back end's launches on the GPU emulator,
whose memory the host can reach. It needs a process of its own, since it puts the emulator in the
driver's place."""

import ctypes
import inspect
import os
import sys
import warnings

import compile_cases
import fata
import torch
import transformers
from compile_cases import attention_inputs, check, compiled
from fata._graph.call import torch_tensors
from fata._graph.program import Program
from fata._torch import launch
from opinfo_cases import Tally, check_operator
from random_programs import random_case
from tolerance import assert_as_good_as_eager

driver = ctypes.CDLL(os.environ["FATA_CUDA_LIB"] + "/libcuda.so.1")
plain_empty = torch.empty_strided


def empty_strided(shape, strides, **options):
    """It ends where the tensor does, so that a read past the end is reported."""
    template = plain_empty(shape, strides, **options)
    if type(template) is not torch.Tensor or template.is_meta or torch.compiler.is_compiling():
        return template
    size, address = template.untyped_storage().nbytes(), ctypes.c_void_p()
    # Bools are read in aligned words, which no allocator splits.
    size += -size % 4 if template.dtype == torch.bool else 0
    assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    memory = (ctypes.c_char * size).from_address(address.value)
    return torch.frombuffer(memory, dtype=template.dtype).as_strided(shape, strides).detach()


def open_program(text, device):
    program = Program(text, "cuda")
    return program, program.close


def launcher(program, device):
    return lambda words: (program.launch(words), program.wait())


def call_on_copies(self, *given, call=launch.Launch.__call__):
    """The emulator takes no memory but its own."""
    copies = [launch.relaid(x, x.stride()) if isinstance(x, torch.Tensor) else x for x in given]
    results = call(self, *copies)
    originals = {id(copy): x for copy, x in zip(copies, given, strict=True)}
    return [originals[id(y)].copy_(y) if id(y) in originals else y for y in results]


def attention(name, rows):
    function = getattr(compile_cases, name)
    under = compiled(function)
    for length in (70, 33, 300):
        inputs = attention_inputs(int(rows), length, "cpu")
        for cache in inputs[1:3]:
            torch._dynamo.maybe_mark_dynamic(cache, 2)
        assert len(check(function, *inputs, under=under).launches) == 1


@torch.no_grad()
def decoder(family, batch):
    model = compile_cases.tiny(family, "cpu")
    tokens = torch.randint(256, (int(batch), 14))
    eager, exact = (model.to(t)(tokens).logits[:, 11:] for t in (torch.bfloat16, torch.float64))
    cache = transformers.StaticCache(config=model.config, max_cache_len=50)
    model.bfloat16()(tokens[:, :11], past_key_values=cache)
    step = compiled(model, fullgraph=True)
    calls = [
        fata.explain(step, token.clone(), past_key_values=cache)
        for token in tokens[:, 11:].split(1, dim=1)
    ]
    assert [len(call.launches) for call in calls] == [1] * 3
    assert_as_good_as_eager(torch.cat([call.result.logits for call in calls], 1), eager, exact)


def operators(*names):
    tally = Tally()
    for name in names:
        check_operator(tally, name, "cpu", most=4)
    tally.assert_right()


def compositions(*seeds):
    tally = Tally()
    tally.check([random_case(int(seed), "cpu") for seed in seeds])
    tally.assert_right()


def slow_kernels():
    """A graph and a compiled function each warn once, and name the caller's line."""
    x = launch.relaid(torch.randn(512, 1024, 8).bfloat16(), (8192, 8, 1))
    graph = fata.new_kernel_graph()
    graph.mark_output(
        graph.exp(graph.slice(graph.new_input(x.shape, dtype=fata.bfloat16), 2, 0, 1))
    )
    torch_tensors.open_on_cpu, torch_tensors.launcher = open_program, launcher
    function = compiled(lambda x: x[..., :1].exp())
    for call in (lambda: graph(inputs=[x])[0], lambda: function(x)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            results = [call(), call()]
        (warning,) = [w for w in caught if w.category is RuntimeWarning]
        assert "in scattered pieces of 2 bytes" in str(warning.message)
        assert warning.filename == __file__, warning.filename
        torch.testing.assert_close(results[1], x[..., :1].exp())


def semantics(*names):
    import test_compile_semantics

    for name in names:
        torch._dynamo.reset()
        test = getattr(test_compile_semantics, f"test_{name}")
        test(**dict.fromkeys(inspect.signature(test).parameters, "cpu"))


torch.manual_seed(0)
first = Program("fata 1\ninput x: f32[1]\noutput y = -x", "cuda")  # It starts the driver.
launch.open_on_cpu, launch.launcher = open_program, launcher
launch.Launch.__call__ = call_on_copies
torch.empty_strided = empty_strided
for case in sys.argv[1:]:
    name, *arguments = case.split(":")
    torch._dynamo.reset()
    globals()[name](*arguments)
