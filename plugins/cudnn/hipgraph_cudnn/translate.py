"""Says a group in cuDNN's terms, or raises NotSupportedError where the two would mean different things."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from hipgraph import ops
from hipgraph.errors import NotSupportedError
from hipgraph.plugin import DataType, NodeInfo, TensorInfo, layout
from hipgraph_cudnn.groups import GRADIENTS, NORMS, POINTWISE, Group, is_packed
from hipgraph_cudnn.recipe import Named, Recipe, Shape, Slot, require

Form = Callable[[TensorInfo], Shape]  # how cuDNN is to see a tensor that lines up with the anchor's result
Result = Callable[[Form], Slot]  # gives the anchor's first result its slot
_MOST_BATCHES = 65_535  # cuDNN gives them an axis of its grid, and past CUDA's limit it fails only when it is run
_CONVOLUTIONS = {  # the frontend's name for each port
    ops.ConvolutionFwd: {"x": "image", "w": "weight"},
    ops.ConvolutionBwd: {"dy": "loss", "w": "filter"},
    ops.ConvolutionWrw: {"x": "image", "dy": "loss"},
}


def translate(group: Group) -> Recipe:
    recipe, chain = Recipe(group.views), [group.anchor, *group.epilogue]
    for node in chain:
        require(node.compute_data_type is DataType.FLOAT, f"{node} computes in {node.compute_data_type}")
    made: dict[TensorInfo, Slot] = {}
    forms: list[Form] = []

    def result(node: NodeInfo, form: Form) -> Slot:
        tensor = node.outputs[node.op.outputs[0]]
        require(tensor.data_type.is_float, f"{tensor} is not a float")
        forms.append(form)
        made[tensor] = recipe.write(tensor, form(tensor)) if node is chain[-1] else recipe.virtual(form(tensor))
        return made[tensor]

    _ANCHORS[type(group.anchor.op)](recipe, group.anchor, partial(result, group.anchor))
    for node in group.epilogue:
        operands = [made.get(tensor) or recipe.read(tensor, forms[0](tensor)) for tensor in node.inputs.values()]
        _pointwise(recipe, node, operands, result(node, forms[0]))
    return recipe


def _fitted(order: Sequence[int], tensor: TensorInfo) -> Shape | None:
    """The tensor packed in `order`, if it is or can be made so. cuDNN reads even the strides of size-1 axes."""
    shape = layout.packed((1,) * (len(order) - len(tensor.dim)) + tensor.dim, order)
    fits = layout.same_strides(tensor.dim, tensor.stride, shape.stride[-len(tensor.dim) :])
    return shape if fits or tensor.data is not None else None


def _in_any(orders: Sequence[Sequence[int]], tensor: TensorInfo) -> Shape:
    """cuDNN accepts some other layouts, and then computes something else."""
    for order in orders:
        if len(order) >= len(tensor.dim) and (shape := _fitted(order, tensor)):
            return shape
    raise NotSupportedError(f"{tensor} has strides {tensor.stride}, a layout that cuDNN does not take here")


def _image_form(node: NodeInfo) -> Form:
    """Channels last or channels first, whichever all the node's tensors are."""
    rank = len(node.tensors[0].dim)
    last = layout.channels_last_order(rank)
    return partial(_in_any, [last if all(_fitted(last, tensor) for tensor in node.tensors) else range(rank)])


def _check_one_type(tensors: Iterable[TensorInfo]) -> None:
    require(len({tensor.data_type for tensor in tensors}) == 1, "its types differ")


def _check_batches(dims: Sequence[int]) -> None:
    require(max(dims, default=1) <= _MOST_BATCHES, f"it has more than {_MOST_BATCHES:,} batches or heads")


def _as_rows(dim: Sequence[int], tensor: TensorInfo) -> Shape:
    require(tensor.data is not None or is_packed(tensor), f"{tensor} is not packed in row-major order")
    return layout.packed(dim)


def _pointwise(recipe: Recipe, node: NodeInfo, operands: Sequence[Slot], result: Slot) -> None:
    op = node.op
    assert isinstance(op, ops.Pointwise)
    require(not (op.relu_lower_clip or op.relu_lower_clip_slope), f"{node} has a lower clip or a slope")
    settings = {} if op.relu_upper_clip is None else {"lower_clip": 0.0, "upper_clip": op.relu_upper_clip}
    named = dict(zip(("a", "b") if len(operands) == 2 else ("input",), operands, strict=True))
    recipe.call(POINTWISE[op.mode], [result], **named, **settings)


def _convolution(recipe: Recipe, node: NodeInfo, result: Result) -> None:
    op = node.op
    assert isinstance(op, ops.ConvolutionFwd | ops.ConvolutionBwd | ops.ConvolutionWrw)
    require(len(op.stride) > 1, "it has one spatial axis")
    require(op.conv_mode is ops.ConvMode.CROSS_CORRELATION, "it flips its filter")
    require(op.pre_padding == op.post_padding, "its padding is uneven")
    _check_one_type(node.inputs.values())
    if "w" in node.inputs and node.inputs["w"].data_type.itemsize == 2:
        _check_widths(node)
    form = _image_form(node)
    operands = {name: recipe.read(node.inputs[p], form(node.inputs[p])) for p, name in _CONVOLUTIONS[type(op)].items()}
    recipe.call(op.method, [result(form)], **operands, padding=op.pre_padding, stride=op.stride, dilation=op.dilation)


def _check_widths(node: NodeInfo) -> None:
    """Its kernels for few channels turn -inf into 0, and those for narrow groups hand one group's NaN to the next."""
    filters, width = node.inputs["w"].dim[:2]
    groups = (node.inputs.get("x") or node.outputs["dx"]).dim[1] // width
    is_depthwise = width == 1 and filters == groups > 1
    is_wide = width % 16 == 0 and (groups == 1 or filters // groups % 16 == 0)
    require(is_depthwise or is_wide, "cuDNN mishandles infinity unless a group's channels are a multiple of 16")


def _matmul(recipe: Recipe, node: NodeInfo, result: Result) -> None:
    a, b = node.inputs["a"], node.inputs["b"]
    require(len(a.dim) <= 3, "it has more than one batch axis")
    require(len(a.dim) == 2 or a.dim[0] == b.dim[0] or 1 in (a.dim[0], b.dim[0]), "its batches are grouped")
    _check_batches([*a.dim[:-2], *b.dim[:-2]])
    _check_one_type([a, b])
    require(a.data_type.itemsize == 2, "cuDNN would round a float32 matmul to TF32")
    left, right = (recipe.read(tensor, _in_any([(0, 1, 2), (0, 2, 1)], tensor)) for tensor in (a, b))
    recipe.call("matmul", [result(partial(_in_any, [(0, 1, 2)]))], A=left, B=right)


def _norm(recipe: Recipe, node: NodeInfo, result: Result) -> None:
    """All three norms, forward and backward. Rows become the first of four axes, as cuDNN's kernels want."""
    op, given, x = node.op, node.inputs, node.inputs["x"]
    data: Form
    parameter: Form
    if isinstance(op, ops.Batchnorm | ops.BatchnormBackward):
        require(len(x.dim) in (4, 5), "x has neither 4 nor 5 axes")
        data = parameter = _image_form(node)
        statistic, statistics_shape = parameter, parameter(given["scale"])
    else:
        columns = math.prod(given["scale"].dim)
        rows = math.prod(x.dim) // columns
        data, parameter = partial(_as_rows, (rows, columns, 1, 1)), partial(_as_rows, (1, columns, 1, 1))
        statistic, statistics_shape = partial(_as_rows, (rows, 1, 1, 1)), layout.packed((rows, 1, 1, 1))

    def read(port: str, form: Form) -> Slot | None:
        return recipe.read(given[port], form(given[port])) if port in given else None

    def write(port: str, form: Form) -> Slot | None:
        return recipe.write(node.outputs[port], form(node.outputs[port])) if port in node.outputs else None

    def saved(port: str) -> Slot:
        return write(port, statistic) or recipe.write(None, statistics_shape)

    is_rms = isinstance(op, ops.RMSNorm | ops.RMSNormBackward)
    names = {"inv_rms": "inv_variance"} if is_rms else {"mean": "mean", "inv_variance": "inv_variance"}
    arguments: dict[str, object] = {"input": read("x", data), "scale": read("scale", parameter)}
    if "dy" in given:
        require(names.keys() <= given.keys(), "the saved statistics are not given")
        arguments |= {"grad": read("dy", data)} | {name: read(port, statistic) for port, name in names.items()}
        arguments |= {"has_dbias": "dbias" in node.outputs} if is_rms else {}
        recipe.call(op.method, [result(data), write("dscale", parameter), write("dbias", parameter)], **arguments)
        return
    arguments |= {"bias": read("bias", parameter), "epsilon": recipe.scalar(given["epsilon"], len(data(x).dim))}
    is_training = isinstance(op, ops.Batchnorm) or not names.keys().isdisjoint(node.outputs)
    results = [result(data), *(saved(port) if is_training else None for port in names)]
    if isinstance(op, ops.Batchnorm):
        # The frontend's Python graph cannot do without running statistics, so it gets some to throw away.
        unused = TensorInfo(*statistics_shape, DataType.FLOAT, "zeros", data=np.zeros(statistics_shape.dim, np.float32))
        for name, port in ("in_running_mean", "running_mean"), ("in_running_var", "running_variance"):
            arguments[name] = read(f"prev_{port}", parameter) or recipe.read(unused, statistics_shape)
            results.append(saved(f"next_{port}"))
        arguments["momentum"] = recipe.scalar(given.get("momentum", given["epsilon"]), len(x.dim))
    else:
        arguments["norm_forward_phase"] = Named("norm_forward_phase", "TRAINING" if is_training else "INFERENCE")
    recipe.call(op.method, results, **arguments)


def _attention(recipe: Recipe, node: NodeInfo, result: Result) -> None:
    op, given = node.op, node.inputs
    assert isinstance(op, ops.Sdpa | ops.SdpaBackward)
    for port in sorted({*given, *node.outputs} - {"q", "k", "v", "o", "stats", "do", "dq", "dk", "dv"}):
        require(False, f"it has {port}")
    _check_batches(given["q"].dim[:2])
    require(not op.alibi_mask, "it has an ALiBi mask")
    _check_one_type(tensor for port, tensor in {**given, **node.outputs}.items() if port != "stats")
    require(given["q"].data_type.itemsize == 2, "cuDNN would round float32 attention to TF32")
    require((op.attn_scale_value or 0) > 0, "its scale is not positive")
    is_bottom_right = op.diagonal_alignment is ops.DiagonalAlignment.BOTTOM_RIGHT
    may_be_empty = given["q"].dim[2] > given["k"].dim[2] and (is_bottom_right or op.left_bound is not None)
    require(not may_be_empty, "a query might see no key")
    form = partial(_in_any, [(0, 1, 2, 3), (0, 2, 1, 3)])
    rows = partial(_as_rows, (*given["q"].dim[:3], 1))
    arguments: dict[str, object] = {
        port.replace("do", "dO"): recipe.read(tensor, (rows if port == "stats" else form)(tensor))
        for port, tensor in given.items()
    }
    arguments |= {
        "attn_scale": op.attn_scale_value,
        "diagonal_alignment": Named("diagonal_alignment", op.diagonal_alignment.name),
        "diagonal_band_left_bound": None if op.left_bound is None else op.left_bound + 1,  # cuDNN counts the diagonal
        "diagonal_band_right_bound": op.right_bound,
    }
    if isinstance(op, ops.SdpaBackward):
        rest = [recipe.write(node.outputs[port], form(node.outputs[port])) for port in ("dk", "dv")]
        recipe.call(op.method, [result(form), *rest], **arguments, use_deterministic_algorithm=True)
    else:
        stats = node.outputs.get("stats")
        results = [result(form), recipe.write(stats, rows(stats)) if stats else None]
        recipe.call(op.method, results, **arguments, generate_stats=stats is not None)


_ANCHORS: dict[type, Callable[[Recipe, NodeInfo, Result], None]] = {
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    **dict.fromkeys((*NORMS, *GRADIENTS), _norm),
    **dict.fromkeys((ops.Sdpa, ops.SdpaBackward), _attention),
    ops.Matmul: _matmul,
}
