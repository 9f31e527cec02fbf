"""Block graphs, against PyTorch run block by block and iteration by iteration."""

import itertools
import random

import fata as mi
import pytest
import torch
import torch.nn.functional as F
from graph_cases import declare, fresh_start, graph_of  # noqa: F401
from tolerance import assert_computes

WHOLE = (-1, -1, -1)


class OneBlock:
    """A block graph's methods for one block. A tile is a list, of one tensor an iteration."""

    def __init__(self, place, grid, iterations, period):
        self.place, self.grid, self.iterations, self.period = place, grid, iterations, period
        self.outputs = []

    def new_input(self, x, input_map, forloop_dim):
        for dim, parts, at in zip(input_map, self.grid, self.place, strict=True):
            x = x.chunk(parts, dim)[at] if dim >= 0 else x
        return x.chunk(self.iterations, forloop_dim) if forloop_dim >= 0 else [x] * self.iterations

    def new_output(self, tile, output_map):
        self.outputs.append((tile[0], output_map))

    def forloop_accum(self, tile, acc=None):
        row = torch.cat(tile, -1)
        if acc == "sum_todimx":
            return [row.unflatten(-1, (-1, self.period)).sum(-2)]
        if acc == "rms":
            return [row.square().mean(-1, True).sqrt()]
        return [getattr(row, acc)(-1, True) if acc else sum(tile)]

    def reduction_max(self, tile, dim):
        tops = list(itertools.accumulate((x.amax(dim, True) for x in tile), torch.maximum))
        return tops, [old - new for old, new in zip(tops[:1] + tops, tops, strict=False)]

    def forloop_accum_max(self, tile):
        return [torch.stack(tile).amax(0)]

    def forloop_accum_rescale(self, tile, factors, acc=None):
        total = 0
        for x, factor in zip(tile, factors, strict=True):
            total = total * factor + (x.sum(-1, True) if acc else x)
        return [total]

    def __getattr__(self, name):
        function = {
            "silu": F.silu,
            "gelu": F.gelu,
            "mul_scalar": torch.mul,
            "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=0),
            "concat": lambda x, y, dim: torch.cat([x, y], dim),
            "reduction": lambda x, dim: x.sum(dim, True),
        }.get(name) or getattr(torch, name)

        def each_iteration(*arguments):
            tiles = [a for a in arguments if isinstance(a, (list, tuple))]
            return [function(*xs, *arguments[len(tiles) :]) for xs in zip(*tiles, strict=True)]

        return each_iteration


def by_blocks(body, tensors, grid, iterations, period):
    blocks = {}
    for place in itertools.product(*map(range, grid)):
        blocks[place] = OneBlock(place, grid, iterations, period)
        body(blocks[place], *tensors)

    def joined(output, place):
        if len(place) == 3:
            return blocks[place].outputs[output][0]
        dim = blocks[0, 0, 0].outputs[output][1][len(place)]
        return torch.cat([joined(output, (*place, at)) for at in range(grid[len(place)])], dim)

    return [joined(output, ()) for output in range(len(blocks[0, 0, 0].outputs))]


def customized(body, tensors, grid, iterations, period=1):
    graph = mi.new_kernel_graph()
    inputs = declare(graph, tensors)
    block = mi.new_threadblock_graph(grid, (128, 1, 1), iterations, period)
    body(block, *inputs)
    for y in graph.customized(inputs, block):
        graph.mark_output(y)
    return graph


def check(body, shapes, grid, iterations, period=1):
    tensors = [torch.randn(shape) for shape in shapes]
    found = customized(body, tensors, grid, iterations, period)(tensors)
    assert_computes(found, lambda *t: by_blocks(body, t, grid, iterations, period), *tensors)


def rmsnorm_linear(b, x, w):
    x, w = b.new_input(x, WHOLE, 1), b.new_input(w, (1, -1, -1), 0)
    y = b.div(b.forloop_accum(b.matmul(x, w)), b.forloop_accum(x, "rms"))
    b.new_output(y, (1, -1, -1))


def gated_mlp(b, x, w1, w2):
    x = b.new_input(x, WHOLE, 1)
    gate, up = (b.forloop_accum(b.matmul(x, b.new_input(w, (1, -1, -1), 0))) for w in (w1, w2))
    b.new_output(b.mul(b.silu(gate), up), (1, -1, -1))


def split_attention(b, q, k, v):
    q, k = b.new_input(q, (0, -1, 1), -1), b.new_input(k, (0, 2, -1), 2)
    weights = b.exp(b.mul_scalar(b.matmul(q, k), 0.25))
    b.new_output(b.forloop_accum(b.matmul(weights, b.new_input(v, (0, 1, -1), 1))), (0, 2, 1))
    b.new_output(b.forloop_accum(weights, "sum"), (0, 2, 1))


def online_softmax(b, q, k, v):
    scores = b.matmul(b.new_input(q, (0, -1, 1), -1), b.new_input(k, (0, 2, -1), 2))
    top, drop = b.reduction_max(scores, 2)
    weights, factor = b.exp(b.sub(scores, top)), b.exp(drop)
    mixed = b.matmul(weights, b.new_input(v, (0, 1, -1), 1))
    b.new_output(b.forloop_accum_rescale(mixed, factor), (0, 2, 1))
    b.new_output(b.forloop_accum_rescale(weights, factor, "sum"), (0, 2, 1))
    b.new_output(b.forloop_accum_max(top), (0, 2, 1))
    b.new_output(b.forloop_accum(b.add(top, drop)), (0, 2, 1))


@pytest.mark.parametrize("iterations", [1, 4])
def test_a_running_maximum_rescales_its_sums(iterations):
    check(online_softmax, [(2, 6, 8), (2, 8, 48), (2, 48, 5)], (2, 3, 2), iterations)


def lora(b, x, w, down, up):
    x, w = b.new_input(x, WHOLE, 1), b.new_input(w, (1, -1, -1), 0)
    low, up = b.matmul(x, b.new_input(down, WHOLE, 0)), b.new_input(up, (1, -1, -1), -1)
    b.new_output(b.forloop_accum(b.matmul(b.concat(x, low, 1), b.concat(w, up, 0))), (1, -1, -1))


def test_mirages_kernels():
    check(rmsnorm_linear, [(2, 32), (32, 24)], (3, 1, 1), 4)
    check(gated_mlp, [(2, 32), (32, 24), (32, 24)], (3, 1, 1), 4)
    check(split_attention, [(2, 8, 4), (2, 4, 24), (2, 24, 4)], (2, 3, 4), 2)
    check(lora, [(2, 32), (32, 24), (32, 4), (4, 24)], (3, 1, 1), 4)


@pytest.mark.parametrize("rows", [1, 8])
def test_plain_cuts_cancel(rows):
    x, w = torch.empty(rows, 512).half(), torch.empty(512, 768).half()
    for body, tensors, plain in [
        (rmsnorm_linear, [x, w], lambda g, a, b: a @ b / g.sqrt(g.mean(a * a, 1))),
        (gated_mlp, [x, w, w], lambda g, a, b, c: g.silu(a @ b) * (a @ c)),
        (lora, [x, w, w[:, :16], w[:16]], lambda g, a, b, c, d: a @ b + a @ c @ d),
    ]:
        graphs = customized(body, tensors, (12, 1, 1), 8), graph_of(plain, *tensors)
        assert len({mi.generate_cuda_program(graph)["code"] for graph in graphs}) == 1


def random_kernel(seed):
    """Tiles are square, so that most operators fit. The others are left out."""
    draw = random.Random(seed)
    rank, side = draw.choice([2, 2, 3]), draw.choice([1, 2, 2, 4])
    grid = [draw.choice([1, 2, 3]) for _ in range(3)]
    if rank == 2:
        grid[draw.randrange(3)] = 1
    iterations = draw.choice([1, 2, 3])

    def random_map():
        dims = draw.sample(range(rank), rank)
        return [dims.pop() if parts > 1 else -1 for parts in grid]

    cuts, shapes = [], []
    for _ in range(3):
        cut = [draw.choice([dim, dim, -1]) for dim in random_map()], draw.randrange(-1, rank)
        shape = [side] * rank
        for dim, parts in zip([*cut[0], cut[1]], [*grid, iterations], strict=True):
            shape[dim] *= parts if dim >= 0 else 1
        cuts.append(cut)
        shapes.append(shape)

    def random_step():
        dim = draw.randrange(-rank, rank)
        pairs = [("add",), ("sub",), ("mul",), ("matmul",), ("matmul",), ("concat", dim)]
        singles = [("gelu",), ("square",), ("clamp", -1, 1), ("rms_norm",), ("reduction", dim)]
        if draw.random() < 0.7:
            return draw.choice(pairs), (-1, -draw.randint(1, 3))
        return draw.choice(singles), (-1,)

    in_loop, after = [random_step() for _ in range(3)], [random_step() for _ in range(2)]
    accs = [draw.choice([None, None, None, "sum", "mean", "rms", "sum_todimx"]) for _ in range(3)]
    output_maps = random_map(), random_map()

    def body(b, *inputs):
        def grown(tiles, steps):
            for (name, *rest), operands in steps:
                try:
                    tiles.append(getattr(b, name)(*(tiles[at] for at in operands), *rest))
                except RuntimeError:
                    continue
            return tiles

        tiles = grown([b.new_input(x, *cut) for x, cut in zip(inputs, cuts, strict=True)], in_loop)
        sums = [b.forloop_accum(tile, acc) for tile, acc in zip(tiles[-3:], accs, strict=True)]
        b.new_output(sums[-1], output_maps[0])
        b.new_output(grown(sums, after)[-1], output_maps[1])

    return body, shapes, grid, iterations


def test_random_kernels():
    # The last three have more labels than a tensor has dimensions.
    for seed in [*range(200), 490, 1248, 1685]:
        try:
            check(*random_kernel(seed))
        except Exception as error:
            pytest.fail(f"seed {seed}: {error}")


def test_sums_modulo_a_period():
    def body(b, x):
        tile = b.sqrt(b.relu(b.new_input(x, (1, 0, -1), 1)))
        b.new_output(b.forloop_accum(tile, "sum_todimx"), (1, 0, -1))

    check(body, [(4, 72)], (2, 2, 1), 3, 4)


def summed(b, x):
    return b.forloop_accum(b.new_input(x, WHOLE, 1))


def finished(b, x):
    b.new_output(summed(b, x), (0, 1, -1))
    return b


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda g, b, x: mi.new_threadblock_graph((2, 1)), r"grid_dim is \(2, 1\)"),
        (lambda g, b, x: mi.new_threadblock_graph((2, 0, 1)), "at least 1"),
        (lambda g, b, x: b.new_input(x, (2, -1, -1), -1), "has no dimension 2"),
        (lambda g, b, x: b.new_input(x, WHOLE, 2), "forloop_dim is 2"),
        (lambda g, b, x: b.new_input(x, (1, 1, -1), -1), "both x and y cut dimension 1"),
        (lambda g, b, x: b.new_input(x, (-1, 0, -1), -1), "axis y cannot cut 4 elements"),
        (lambda g, b, x: b.new_input(x, (0, -1, -1), 0), "the loop cannot cut 2 elements"),
        (lambda g, b, x: b.new_output(b.new_input(x, WHOLE, 1), (0, 1, -1)), "no accumulator"),
        (lambda g, b, x: b.new_output(summed(b, x), (0, -1, -1)), "3 blocks along y write one"),
        (lambda g, b, x: b.add(summed(b, x), b.new_input(x, WHOLE, 1)), "the other does not"),
        (lambda g, b, x: b.forloop_accum(summed(b, x)), "already follows"),
        (lambda g, b, x: b.forloop_accum(b.new_input(x, WHOLE, 1), "max"), "acc is 'max'"),
        (lambda g, b, x: b.forloop_accum(b.new_input(x, WHOLE, 1), "sum_todimx"), "no multiple"),
        (lambda g, b, x: b.matmul(summed(b, x), summed(b, x)), "inner extents are 3 and 4"),
        (lambda g, b, x: mi.new_threadblock_graph((1, 1, 1)).exp(summed(b, x)), "another block"),
        (lambda g, b, x: g.customized([x], b), "call new_output"),
        (lambda g, b, x: g.customized([x, x], finished(b, x)), "has 2 inputs"),
        (lambda g, b, x: g.customized([g.transpose(x)], finished(b, x)), r"is float16\[12, 4\]"),
    ],
)
def test_illegal_block_graphs(step, message):
    graph = mi.new_kernel_graph()
    block = mi.new_threadblock_graph((2, 3, 1), (128, 1, 1), 4, 2)
    with pytest.raises(mi.InvalidError, match=message):
        step(graph, block, graph.new_input((4, 12)))
