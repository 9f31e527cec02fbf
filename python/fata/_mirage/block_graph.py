"""Block graphs: what one block of a kernel's grid computes, in Mirage's notation.

Fata's compiler chooses its own grid, so a block graph is translated to ordinary operators on whole
tensors. Recording an operator checks it on the tiles of one block, and saves a rule. `customized`
later runs the rules, which state each operator for all blocks at once (see tiles.py)."""

import functools
import operator
from collections.abc import Callable, Sequence

from fata._graph.builder import Argument, Builder, Dims, Value
from fata._library import InvalidError, UnsupportedError
from fata._mirage import tiles
from fata._mirage.tensor import Shaped, Tensor, as_dims, as_number
from fata._mirage.tiles import COLUMNS, LOOP, PERIODS, Tiles

Rule = Callable[..., Tiles]  # Takes a kernel graph's builder, and the tiles of each operand.

AXES = "xyz"
ACCUMULATORS = (None, "sum", "mean", "rms", "sum_todimx")


class BlockTensor(Shaped):
    """One block's tile in one iteration of the loop or, after an accumulator, at the loop's end."""

    def __init__(
        self, value: Value, operands: Sequence["BlockTensor"], rule: Rule | None, accumulated: bool
    ) -> None:
        self._value = value
        self._operands = operands
        self._rule = rule  # None for an input.
        self._accumulated = accumulated
        # Whether the tile differs from one iteration to the next.
        self._loops: bool = any(operand._loops for operand in operands)

    def _is_product(self) -> bool:
        return self._value.op == "matmul" and not self._accumulated

    def _halves(self, dim: int) -> Sequence["BlockTensor"]:
        """Its operands if it concatenates them along this dimension, counted from the end."""
        joins = self._value.op == "concat" and not self._accumulated
        return self._operands if joins and self._operands[0].dim(dim) < self.dim(dim) else ()


def as_triple(name: str, integers: Sequence[int]) -> Dims:
    if len(integers) != len(AXES):
        raise InvalidError(f"{name} is {tuple(integers)}, expected one integer each for x, y and z")
    return as_dims(integers)


def as_groups(rank: int, cut_dims: Sequence[int]) -> list[tiles.Group]:
    """The labels of a whole tensor, given the dimension that each grid axis and the loop cut."""
    return [
        (*(axis for axis, cut in enumerate(cut_dims) if cut == dim), dim - rank)
        for dim in range(rank)
    ]


class BlockGraph:
    """Made by new_threadblock_graph, and used by a kernel graph's `customized`."""

    def __init__(self, grid_dim: Sequence[int], forloop_range: int, reduction_dimx: int) -> None:
        self._grid = as_triple("grid_dim", grid_dim)
        self._iterations = operator.index(forloop_range)
        self._period = operator.index(reduction_dimx)
        if min(*self._grid, self._iterations, self._period) < 1:
            raise InvalidError(
                f"grid_dim is {self._grid}, forloop_range {forloop_range} and reduction_dimx "
                f"{reduction_dimx}; each must be at least 1"
            )
        self._one_block = Builder()
        self._tensors: list[BlockTensor] = []
        # For each input: the whole tensor's extents, and the dimension that x, y, z and the loop
        # cut.
        self._inputs: dict[BlockTensor, tuple[Dims, Dims]] = {}
        self._outputs: list[tuple[BlockTensor, Dims]] = []

    def _check_map(self, name: str, mapping: Sequence[int], tensor: Shaped) -> Dims:
        cuts = as_triple(name, mapping)
        for axis, dim in enumerate(cuts):
            if not -1 <= dim < tensor.num_dims:
                raise InvalidError(f"{name} is {cuts}, but {tensor} has no dimension {dim}")
            rivals = [
                other for other in range(axis) if cuts[other] == dim and self._grid[other] > 1
            ]
            if dim >= 0 and self._grid[axis] > 1 and rivals:
                raise InvalidError(
                    f"{name} is {cuts}, so both {AXES[rivals[0]]} and {AXES[axis]} cut "
                    f"dimension {dim}"
                )
        return cuts

    def _check_owned(self, *tensors: BlockTensor) -> None:
        for tensor in tensors:
            if not isinstance(tensor, BlockTensor):
                raise TypeError(f"an operand is {tensor!r}, expected a tensor of the block graph")
            if tensor not in self._tensors:
                raise InvalidError(f"{tensor} belongs to another block graph")

    def _record(
        self, op: str, operands: Sequence[BlockTensor], rule: Rule, *rest: Argument
    ) -> BlockTensor:
        self._check_owned(*operands)
        if len({operand._accumulated for operand in operands}) > 1:
            raise InvalidError(f"{op}: one operand follows an accumulator, and the other does not")
        value = self._one_block.apply(op, *(operand._value for operand in operands), *rest)
        self._tensors.append(BlockTensor(value, operands, rule, operands[0]._accumulated))
        return self._tensors[-1]

    def _unary(self, op: str, A: BlockTensor, *numbers: float) -> BlockTensor:
        rest = [as_number(number) for number in numbers]
        return self._record(op, [A], lambda b, x: tiles.unary(b, op, x, *rest), *rest)

    def _binary(self, op: str, A: BlockTensor, B: BlockTensor) -> BlockTensor:
        return self._record(op, [A, B], lambda b, x, y: tiles.binary(b, op, x, y))

    def new_input(self, dtensor: Tensor, input_map: Sequence[int], forloop_dim: int) -> BlockTensor:
        """The block's tile of a kernel graph's tensor: the grid cuts it, and then the loop."""
        if not isinstance(dtensor, Tensor):
            raise TypeError(f"dtensor is {dtensor!r}, expected a tensor of a kernel graph")
        cuts = (*self._check_map("input_map", input_map, dtensor), operator.index(forloop_dim))
        if not -1 <= forloop_dim < dtensor.num_dims:
            raise InvalidError(f"forloop_dim is {forloop_dim}, but {dtensor} has no such dimension")
        dims = list(dtensor._value.dims)
        cutters = [*(f"grid axis {axis}" for axis in AXES), "the loop"]
        for cutter, dim, parts in zip(cutters, cuts, (*self._grid, self._iterations), strict=True):
            if dim >= 0:
                if dims[dim] % parts:
                    raise InvalidError(
                        f"{cutter} cannot cut {dims[dim]} elements of dimension {dim} of {dtensor} "
                        f"into {parts} equal parts"
                    )
                dims[dim] //= parts
        tile = BlockTensor(self._one_block.add_input(tuple(dims), dtensor.dtype), (), None, False)
        tile._loops = forloop_dim >= 0
        self._tensors.append(tile)
        self._inputs[tile] = (dtensor._value.dims, cuts)
        return tile

    def new_output(self, stensor: BlockTensor, output_map: Sequence[int]) -> None:
        """Makes an output of the blocks' tiles, concatenated along the mapped dimensions."""
        self._check_owned(stensor)
        cuts = self._check_map("output_map", output_map, stensor)
        if not stensor._accumulated:
            raise InvalidError(f"the output {stensor} follows no accumulator; use forloop_accum")
        for axis, dim, parts in zip(AXES, cuts, self._grid, strict=True):
            if dim < 0 and parts > 1:
                raise InvalidError(
                    f"output_map is {cuts}, so the {parts} blocks along {axis} write one place"
                )
        self._outputs.append((stensor, cuts))

    def matmul(self, A: BlockTensor, B: BlockTensor) -> BlockTensor:
        whole = self._record("matmul", [A, B], lambda b, x, y: tiles.product(b, x, y, False))
        # Mirage spells a @ c + b @ d as concat(a, b) @ concat(c, d). Undo that, since the fast
        # kernels stream each matrix from its own memory.
        left, right = A._halves(-1), B._halves(-2)
        if left and right and left[0].dim(-1) == right[0].dim(-2):
            parts = self.add(*map(self.matmul, left, right))
            return parts if parts.dtype is whole.dtype else whole
        return whole

    def add(self, A: BlockTensor, B: BlockTensor) -> BlockTensor:
        return self._binary("add", A, B)

    def sub(self, A: BlockTensor, B: BlockTensor) -> BlockTensor:
        return self._binary("sub", A, B)

    def mul(self, A: BlockTensor, B: BlockTensor) -> BlockTensor:
        return self._binary("mul", A, B)

    def div(self, A: BlockTensor, B: BlockTensor) -> BlockTensor:
        return self._binary("div", A, B)

    def exp(self, A: BlockTensor) -> BlockTensor:
        return self._unary("exp", A)

    def silu(self, A: BlockTensor) -> BlockTensor:
        return self._unary("silu", A)

    def gelu(self, A: BlockTensor) -> BlockTensor:
        return self._unary("gelu", A)

    def relu(self, A: BlockTensor) -> BlockTensor:
        return self._unary("relu", A)

    def sqrt(self, A: BlockTensor) -> BlockTensor:
        return self._unary("sqrt", A)

    def square(self, A: BlockTensor) -> BlockTensor:
        return self.mul(A, A)

    def clamp(self, A: BlockTensor, min_val: float, max_val: float) -> BlockTensor:
        return self._unary("clamp", A, min_val, max_val)

    def mul_scalar(self, A: BlockTensor, s: float) -> BlockTensor:
        return self._unary("mul", A, s)

    def rms_norm(self, A: BlockTensor) -> BlockTensor:
        """Over the tile's last dimension."""
        return self._record("rms_norm", [A], tiles.normalized, 0.0)

    def concat(self, A: BlockTensor, B: BlockTensor, dim: int) -> BlockTensor:
        def rule(b: Builder, x: Tiles, y: Tiles) -> Tiles:
            return tiles.joined(b, x, y, dim % A.num_dims - A.num_dims)

        return self._record("concat", [A, B], rule, operator.index(dim))

    def reduction(self, A: BlockTensor, dim: int) -> BlockTensor:
        """The sum within the tile. The dimension stays, with extent 1."""

        def rule(b: Builder, x: Tiles) -> Tiles:
            return tiles.summed(b, x, [dim % A.num_dims - A.num_dims])

        return self._record("sum", [A], rule, operator.index(dim))

    def reduction_max(self, A: BlockTensor, dim: int) -> tuple[BlockTensor, BlockTensor]:
        """The largest element along the dimension in all iterations so far, and the previous such
        maximum less this one. The first iteration has 0 for that."""

        def running(lags: int) -> BlockTensor:
            def rule(b: Builder, x: Tiles) -> Tiles:
                def takes(own: Value, other: Value) -> Value:
                    return b.apply(
                        "less_equal", other, b.apply("maximum", b.apply("sub", own, lags), 0)
                    )

                tops = tiles.summed(b, x, [dim % A.num_dims - A.num_dims], "max")
                return tiles.across_loop(b, tops, self._iterations, "max", takes)

            tensor = self._record("max", [A], rule, operator.index(dim))
            tensor._loops = True
            return tensor

        self._check_owned(A)
        self._accumulated_value(A, None)
        top = running(0)
        return top, self.sub(running(1), top)

    def forloop_accum_max(self, A: BlockTensor) -> BlockTensor:
        self._check_owned(A)
        value = self._accumulated_value(A, None)
        self._tensors.append(
            BlockTensor(value, [A], lambda b, x: tiles.summed(b, x, [LOOP], "max"), True)
        )
        return self._tensors[-1]

    def forloop_accum_rescale(
        self, A: BlockTensor, B: BlockTensor, acc: str | None = None
    ) -> BlockTensor:
        """Each iteration multiplies the total so far by B, which is an exp, and then adds A."""
        self._check_owned(A, B)
        if B._value.op != "exp" or B._accumulated or acc not in (None, "sum"):
            raise UnsupportedError(
                'forloop_accum_rescale: B must be an exp within the loop, and acc None or "sum"'
            )

        def rule(b: Builder, exponent: Tiles) -> Tiles:
            later = tiles.across_loop(
                b, exponent, self._iterations, "sum", functools.partial(b.apply, "less")
            )
            return tiles.unary(b, "exp", later)

        factor = self._record("exp", B._operands, rule)
        factor._loops = True
        return self.forloop_accum(self.mul(self.reduction(A, -1) if acc else A, factor))

    def _accumulated_value(self, A: BlockTensor, acc: str | None) -> Value:
        if acc not in ACCUMULATORS:
            raise InvalidError(f"acc is {acc!r}, expected one of {ACCUMULATORS}")
        if A._accumulated:
            raise InvalidError(f"forloop_accum: {A} already follows an accumulator")
        if A.dtype.is_integer:
            raise InvalidError(f"forloop_accum: {A} holds integers, expected reals")
        if acc is None:
            return A._value
        if acc != "sum_todimx":
            return self._one_block.apply("sum", A._value, -1)
        if A.dim(-1) % self._period:
            raise InvalidError(
                f"sum_todimx: the last extent of {A} is no multiple of reduction_dimx, "
                f"{self._period}"
            )
        return self._one_block.apply("slice", A._value, -1, 0, self._period)

    def _sum_early(self, A: BlockTensor) -> BlockTensor | None:
        """Moves the sum over the iterations up to the products that A is made of, or returns None.

        A summed product is one matmul with a longer inner dimension, which has a fast kernel. So
        sum(p + q) becomes sum(p) + sum(q), and sum(p @ w) becomes sum(p) @ w if w does not loop."""
        if A._value.op in ("add", "sub") and all(x._is_product() for x in A._operands):
            x, y = map(self.forloop_accum, A._operands)
            return self._binary(A._value.op, x, y)
        if A._is_product() and A._operands[0]._is_product() and not A._operands[1]._loops:
            factor = A._operands[1]
            after = BlockTensor(factor._value, [factor], lambda b, x: x, True)
            self._tensors.append(after)
            return self.matmul(self.forloop_accum(A._operands[0]), after)
        return None

    def forloop_accum(self, A: BlockTensor, acc: str | None = None) -> BlockTensor:
        """The sum over the iterations. "sum", "mean" and "rms" also collapse the last dimension,
        and "sum_todimx" adds its elements whose index is equal modulo reduction_dimx."""
        self._check_owned(A)
        value = self._accumulated_value(A, acc)
        if acc is None and (early := self._sum_early(A)):
            return early
        # A product that is summed over the loop is one longer product.
        is_product = A._is_product() and acc != "rms"

        def rule(b: Builder, *operands: Tiles) -> Tiles:
            repeats = 1 if any(LOOP in x.extents for x in operands) else self._iterations
            x = tiles.product(b, operands[0], operands[1], True) if is_product else operands[0]
            if acc == "rms":
                x = tiles.binary(b, "mul", x, x)
            if acc == "sum_todimx":
                x = tiles.summed(b, tiles.in_periods(x, self._period), [LOOP, PERIODS])
            else:
                x = tiles.summed(b, x, [LOOP, COLUMNS] if acc else [LOOP])
            if acc in ("mean", "rms"):
                x = tiles.unary(b, "div", x, A.dim(-1) * self._iterations // repeats)
                return tiles.unary(b, "sqrt", x) if acc == "rms" else x
            return tiles.unary(b, "mul", x, repeats) if repeats > 1 else x

        self._tensors.append(BlockTensor(value, A._operands if is_product else [A], rule, True))
        return self._tensors[-1]

    def _cut_inputs(self, values: Sequence[Value]) -> dict[BlockTensor, Tiles]:
        if len(values) != len(self._inputs):
            raise InvalidError(
                f"customized has {len(values)} inputs, but the block graph has {len(self._inputs)}"
            )
        tiles_of = {}
        for index, (tile, (dims, cuts)) in enumerate(self._inputs.items()):
            value = values[index]
            if (value.dims, value.dtype) != (dims, tile.dtype):
                raise InvalidError(
                    f"input {index} of customized is {value.dtype.name}{list(value.dims)}, but the "
                    f"block graph takes {tile.dtype.name}{list(dims)}"
                )
            extents = dict(enumerate((*self._grid, self._iterations)))
            extents.update(enumerate(tile._value.dims, -len(dims)))
            tiles_of[tile] = tiles.labelled(value, as_groups(len(dims), cuts), extents)
        return tiles_of

    def _translate(self, b: Builder, values: Sequence[Value]) -> list[Value]:
        """Records the statements that give the outputs from these inputs."""
        if not self._outputs:
            raise InvalidError("the block graph has no output; call new_output")
        tiles_of = self._cut_inputs(values)
        needed = {tensor for tensor, _ in self._outputs}
        for tensor in reversed(self._tensors):
            needed.update(tensor._operands if tensor in needed else ())
        for tensor in self._tensors:
            if tensor._rule and tensor in needed:
                tiles_of[tensor] = tensor._rule(b, *(tiles_of[x] for x in tensor._operands))
        grid = dict(enumerate(self._grid))
        return [
            tiles.filled(b, tiles_of[tensor], as_groups(tensor.num_dims, cuts), grid)
            for tensor, cuts in self._outputs
        ]


def new_threadblock_graph(
    grid_dim: Sequence[int],
    block_dim: Sequence[int] | None = None,
    forloop_range: int = 1,
    reduction_dimx: int = 1,
) -> BlockGraph:
    """An empty block graph. The grid and the loop say what is computed; the compiler chooses its
    own, and ignores block_dim."""
    return BlockGraph(grid_dim, forloop_range, reduction_dimx)
