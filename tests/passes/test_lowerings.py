"""Compares each decomposition with the float layer, over seeded random shapes and options."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qpipe import StageError
from qpipe.fixes.catalog import catalog
from qpipe.worker.ir import graphs
from tests.passes.support import M55, U55, assert_same_function, layer, model, rewritten
from tests.support import slow, zoo

trained = zoo("layers").trained


def sizes(draw, count, low=1, high=6):
    return [draw.randint(low, high) for _ in range(count)]


def flag(draw):
    return draw.random() < 0.5


def recurrent_layer(draw):
    kind, (width, size, batch, steps) = draw.choice(["RNN", "GRU", "LSTM"]), sizes(draw, 4, 1, 3)
    options = {"bias": flag(draw)} | ({"nonlinearity": draw.choice(["tanh", "relu"])} if kind == "RNN" else {})
    if draw.random() < 0.3:
        layer, shape, states = getattr(nn, f"{kind}Cell")(width, size, **options), [batch, width], [[batch, size]] * 2
    else:
        depth, both, first = draw.randint(1, 2), flag(draw), flag(draw)
        options |= {"proj_size": size - 1} if kind == "LSTM" and flag(draw) else {}
        layer = getattr(nn, kind)(width, size, depth, batch_first=first, bidirectional=both, **options)
        shape, count = [batch, steps, width] if first else [steps, batch, width], depth * (2 if both else 1)
        states = [[count, batch, options.get("proj_size") or size], [count, batch, size]]
    if flag(draw):
        return layer, shape
    return (lambda x, h, c: layer(x, (h, c) if kind == "LSTM" else h)), shape, *states


def transposed_convolution(draw):
    axes, groups = draw.randint(1, 3), draw.randint(1, 3)
    kernel, stride, dilation = sizes(draw, axes, 1, 4), sizes(draw, axes, 1, 4), sizes(draw, axes, 1, 2)
    extra, padding = [draw.randrange(step) for step in stride], [draw.randrange(size) for size in kernel]
    inputs, outputs = (groups * count for count in sizes(draw, 2, 1, 2))
    layer = getattr(nn, f"ConvTranspose{axes}d")(
        inputs, outputs, kernel, stride, padding, extra, groups, flag(draw), dilation
    )
    after = [trained(getattr(nn, f"BatchNorm{axes}d")(outputs)), nn.ReLU()] if flag(draw) else []
    if groups == 1 and axes == 2:
        layer.dilation = (2, 1)  # or the target would have it
    return nn.Sequential(layer, *after), [draw.randint(1, 2), inputs, *sizes(draw, axes, 4, 5)]


def volume_layer(draw):
    kernel, stride, groups = sizes(draw, 3, 1, 3), sizes(draw, 3, 1, 3), draw.randint(1, 2)
    padding = [draw.randint(0, size // 2) for size in kernel]
    layer = draw.choice(
        [
            nn.Conv3d(2, 4, kernel, stride, padding, sizes(draw, 3, 1, 2), groups, flag(draw)),
            nn.MaxPool3d(kernel, stride, padding, ceil_mode=flag(draw)),
            nn.AvgPool3d(kernel, stride, padding, flag(draw), flag(draw)),
        ]
    )
    return layer, [*sizes(draw, draw.randint(0, 1), 1, 2), 2, *sizes(draw, 3, 5, 6)]


def matrix_product(draw):
    batch, rows, inner, columns = sizes(draw, 4, 2, 4)
    left, right = draw.choice([[inner], [rows, inner], [batch, rows, inner]]), draw.choice([[inner], [inner, columns]])
    weight, graph = torch.randn(left), torch.randn(inner, columns)
    return draw.choice(
        [
            (lambda x: weight @ x, right),
            (lambda x: x @ graph, left),
            (torch.matmul, [batch, 1, rows, inner], [rows, inner, columns]),
            (lambda x: torch.einsum("nctv,vw->nctw", x, graph), [1, batch, rows, inner]),
            (lambda x: torch.einsum("vw,...vt->...tw", graph, x), [batch, inner, rows]),
            (lambda x: torch.tensordot(x, graph, 1), [rows, inner]),
            (nn.Bilinear(inner, rows, columns), [batch, inner], [batch, rows]),
        ]
    )


def normalization(draw):
    shape = [draw.randint(1, 2), 4, *sizes(draw, draw.randint(1, 3), 2, 4)]
    last, affine = shape[-draw.randint(1, 2) :], flag(draw)
    instance = getattr(nn, f"InstanceNorm{len(shape) - 2}d")(4, affine=affine, track_running_stats=flag(draw))
    layers = nn.LayerNorm(last, 0.1, affine, flag(draw)), nn.RMSNorm(last, 0.1, affine), nn.GroupNorm(2, 4, 0.1, affine)
    return trained(draw.choice([*layers, instance])), shape


def compound_activation(draw):
    shape = [2 * size for size in sizes(draw, draw.randint(2, 4), 1, 3)]
    axis, slopes = draw.randrange(-len(shape), len(shape)), nn.PReLU(draw.choice([1, shape[1]]))
    nn.init.uniform_(slopes.weight, -0.5, draw.choice([0.5, 3]))
    return draw.choice([slopes, nn.GLU(axis), nn.LogSoftmax(axis)]), shape


def resize(draw):
    axes = draw.randint(1, 3)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes - 1]
    options = {"mode": draw.choice(["nearest", "nearest-exact", *smooth, *smooth])}
    if options["mode"] in smooth:
        options["align_corners"] = draw.random() < 0.3
    longest = 70 if axes == 1 else 7
    factors = [draw.choice([1, 2, 3, 4, 6]) for _ in range(axes)]
    options |= draw.choice([{"size": sizes(draw, axes, 1, longest)}, {"scale_factor": factors}, {"scale_factor": 1.7}])
    return lambda x: F.interpolate(x, **options), [draw.randint(1, 2), 2, *sizes(draw, axes, 1, longest)]


def reduction(draw):
    shape = sizes(draw, draw.randint(1, 4), 2, 5)
    axes, keep = draw.sample(range(-len(shape), 0), draw.randint(1, len(shape))), flag(draw)
    order = draw.choice([1, 2, 3, torch.inf])
    function = draw.choice(
        [
            lambda x: (x.sum(axes, keep), x.sum(), x.cumsum(axes[0])),
            lambda x: (x.var(axes, keepdim=keep), x.std(unbiased=keep), *torch.std_mean(x, axes, correction=0)),
            lambda x: (x.max(), x.amin(), x.min(axes[0], keep)[0], x.max(axes[0])[1].float()),
            lambda x: (torch.linalg.vector_norm(x, order, axes, keep), x.logsumexp(axes, keep)),
            lambda x: F.cosine_similarity(x, x.exp(), axes[0]),
        ]
    )
    return function, shape


def uneven_pooling(draw):
    axes, size = draw.randint(1, 3), draw.choice([5, 7, 11])
    adaptive = getattr(nn, f"Adaptive{draw.choice(['Avg', 'Max'])}Pool{axes}d")(sizes(draw, axes, 2, 4))
    return draw.choice(
        [
            (adaptive, [draw.randint(1, 2), 2, *[size] * axes]),
            (nn.AvgPool2d(3, 2, 1, flag(draw), flag(draw), divisor_override=5), [1, 2, size, 6]),
            (nn.AvgPool1d(3, 2, 1, ceil_mode=True), [1, 2, size + 1]),
            (nn.AvgPool1d(9, draw.randint(1, 3), 4, count_include_pad=False), [1, 2, 10 * size]),
        ]
    )


def batch_pooling(draw):
    layer = draw.choice([nn.AvgPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=flag(draw)), nn.AdaptiveAvgPool2d(1)])
    return layer, [*sizes(draw, draw.randint(1, 2), 2, 3), *sizes(draw, 2, 3, 6)]


def pool_padding(draw):
    kernel = draw.randint(2, 5)
    return nn.AvgPool2d((1, kernel), (1, draw.randint(1, 3)), (0, kernel // 2)), [1, 3, 1, draw.randint(5, 9)]


def embedding_table(draw):
    mode = draw.choice(["sum", "mean", "max"])
    layer = draw.choice([nn.Embedding(4, 3, draw.choice([None, 0])), nn.EmbeddingBag(4, 3, mode=mode)])
    if flag(draw):
        return lambda x: layer(x.argmax(-1)), [*sizes(draw, 2, 1, 3), 4]
    bags = nn.EmbeddingBag(4, 3, mode=mode, padding_idx=draw.choice([None, 1]), include_last_offset=flag(draw))
    starts, varies = torch.tensor([0, *sorted(sizes(draw, 2, 0, 6)), 6]), flag(draw)

    def uneven(x, weights):
        offsets = starts + 0 * x.argmax() if varies else starts
        return bags(x.argmax(-1), offsets, weights if mode == "sum" else None)

    return uneven, [6, 4], [6]


def compound_operator(draw):
    shape, reduction = sizes(draw, 2, 2, 4), {"reduction": draw.choice(["none", "mean", "sum"])}
    rows = [
        lambda x, y: (x.lerp(y, 0.3), x.lerp(y, x.sigmoid()), x.addcmul(x, y, value=2), x.addcdiv(x, y.exp())),
        lambda x, y: (x.add(y, alpha=0.5), x.sub(y, alpha=-2), torch.rsub(x, y, alpha=3), x.clamp(y, y + 1)),
        lambda x, y: (
            x.hypot(y),
            x.logaddexp(y),
            x.fmax(y),
            x.fmin(y),
            x.diff(prepend=y),
            x.dist(y),
            torch.cdist(x, y),
        ),
        lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x[0].outer(y[0])),
        lambda x, y: (
            x.addr(x[:, 0], y[0], beta=2),
            x[:, 0].addmv(x, y[0]),
            x[0, 0].baddbmm(x[None], y.T[None], alpha=2),
        ),
        lambda x, y: [loss(x, y, **reduction) for loss in (F.mse_loss, F.l1_loss, F.soft_margin_loss)],
        lambda x, y: (F.huber_loss(x, y, delta=0.7, **reduction), F.smooth_l1_loss(x, y, beta=0.4, **reduction)),
        lambda x, y: (
            F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y.abs(), **reduction),
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0].abs(), **reduction),
            F.kl_div(x, y.sigmoid(), reduction="sum"),
            F.kl_div(x, y, reduction="none", log_target=True),
        ),
    ]
    chosen = draw.sample(rows, 3)
    return lambda x, y: [row(x, y) for row in chosen], shape, shape


def indexed_write(draw):
    shape, axis = sizes(draw, 3, 3, 4), draw.randrange(3)
    index, varies = torch.randint(3, [shape[axis]]), flag(draw)
    scattered = torch.randint(3, (2, 2, 2)) if flag(draw) else index.view(-1, *[1] * (2 - axis)).expand(shape)

    def write(x, y):
        at = index + 0 * x.argmax() if varies else index
        return (
            x.index_add(axis, at, y, alpha=2),
            x.index_put((at[:, None] - 3, at[:2]), y[0, 0], accumulate=True),
            x.scatter_add(axis, scattered, y),
            x.index_put((y[..., 0] > 0,), torch.tensor(0.5)),
            x.index_fill(axis, index, 2.0),
        )

    return write, shape, shape


def order_statistic(draw):
    shape = sizes(draw, draw.choice([1, 2, 5]), 1, 2)
    axis, keep = draw.randrange(-len(shape), len(shape)), flag(draw)
    shape[axis] = draw.choice([2, 3, 5, 6, 9, 12])
    k, q, between = draw.randint(1, shape[axis]), draw.random(), draw.choice(["linear", "nearest", "midpoint"])
    function = draw.choice(
        [
            lambda x: (x.median(axis, keep)[0], x.median(), x.median(axis)[1].float()),
            lambda x: (x.kthvalue(k, axis, keep)[0], x.quantile(q, axis, keep, interpolation=between)),
            lambda x: x.sort(axis, keep)[0],
        ]
    )
    return function, shape


def grid_sample(draw):
    batch, (height, width) = draw.randint(1, 2), draw.choice([sizes(draw, 2, 1, 5), [20, 20]])
    grid = torch.rand(batch, height + 1, width, 2) * 3 - 1.5
    modes = draw.choice(["bilinear", "nearest", "bicubic"]), draw.choice(["zeros", "border", "reflection"]), flag(draw)
    return lambda x: F.grid_sample(x, grid, *modes), [batch, 2, height, width]


def dilated_pooling(draw):
    axes = draw.randint(1, 3)
    kernel, dilation = sizes(draw, axes, 1, 3), [2, *sizes(draw, axes - 1, 1, 3)]
    padding = [draw.randint(0, size // 2) for size in kernel]
    layer = getattr(nn, f"MaxPool{axes}d")(kernel, sizes(draw, axes, 1, 3), padding, dilation, ceil_mode=flag(draw))
    return layer, [*sizes(draw, draw.randint(1, 2), 1, 2), *sizes(draw, axes, 7, 9)]


def sliding_window(draw):
    kernel, stride, dilation, padding = (
        sizes(draw, 2, 2, 3),
        sizes(draw, 2, 1, 2),
        sizes(draw, 2, 1, 2),
        sizes(draw, 2, 0, 1),
    )
    layer = draw.choice([nn.Unfold(kernel, dilation, padding, stride), lambda x: x.unfold(2, 3, 2).unfold(3, 2, 1)])
    return layer, [draw.randint(1, 2), 2, *sizes(draw, 2, 5, 7)]


def dynamic_weight(draw):
    axes, groups = draw.randint(0, 3), draw.randint(1, 2)
    if not axes:
        return F.linear, [*sizes(draw, draw.randint(0, 2), 1, 3), 4], [3, 4], [3]
    kernel, stride, dilation = sizes(draw, axes, 1, 3), sizes(draw, axes, 1, 3), sizes(draw, axes, 1, 2)
    options = {"stride": stride, "padding": sizes(draw, axes, 0, 2), "dilation": dilation, "groups": groups}
    name, weight = f"conv{axes}d", [3 * groups, 2, *kernel]
    if flag(draw):
        name, weight = f"conv_transpose{axes}d", [2 * groups, 3, *kernel]
        options["output_padding"] = [draw.randrange(step) for step in stride]
    elif flag(draw):
        options |= {"stride": 1, "padding": draw.choice(["same", "valid"])}
    shape = [*sizes(draw, draw.randint(0, 1), 1, 2), 2 * groups, *sizes(draw, axes, 5, 6)]
    return lambda *operands: getattr(F, name)(*operands, **options), shape, weight, [3 * groups]


def tensor_select(draw):
    shape, compare = sizes(draw, draw.randint(1, 3), 2, 4), draw.choice([torch.gt, torch.le, torch.ge, torch.lt])
    fixed = torch.randn(shape[-1]) > 0
    function = draw.choice(
        [
            lambda x, y: torch.where(compare(x, y), x, y.tanh()),
            lambda x, y: torch.where(compare(x, 0.5) & ~(y > 0), 2.0, x),
            lambda x, y: x.masked_fill((y > 1) | compare(x, y), 0.0),
            lambda x, y: torch.where(fixed, x, y),
            lambda x, y: compare(x, y).float() * x + (x > y) * y,
        ]
    )
    return function, shape, shape


CASES = {
    "batch-pooling": (batch_pooling, U55, ""),
    "compound-activation": (compound_activation, M55, "prelu glu log_softmax"),
    "compound-operator": (compound_operator, U55, "lerp addc hypot mse huber binary kl_div cdist remainder baddbmm"),
    "dilated-pooling": (dilated_pooling, M55, "max_pool"),
    "dynamic-weight": (dynamic_weight, M55, "conv linear"),
    "embedding-table": (embedding_table, M55, "embedding embedding_bag"),
    "grid-sample": (grid_sample, U55, "grid_sampler"),
    "indexed-write": (indexed_write, M55, "index_ scatter"),
    "matrix-product": (matrix_product, M55, "matmul einsum tensordot bilinear"),
    "normalization": (normalization, M55, "layer_norm rms_norm group_norm instance_norm"),
    "order-statistic": (order_statistic, M55, "median kthvalue quantile sort"),
    "pool-padding": (pool_padding, M55, ""),
    "recurrent-layer": (recurrent_layer, M55, "rnn gru lstm"),
    "reduction": (reduction, M55, "sum cumsum var std max min linalg logsumexp cosine"),
    "resize": (resize, U55, "upsample"),
    "sliding-window": (sliding_window, M55, "unfold im2col"),
    "tensor-select": (tensor_select, U55, "where masked_fill"),
    "transposed-convolution": (transposed_convolution, M55, "conv_transpose batch_norm"),
    "uneven-pooling": (uneven_pooling, M55, "adaptive avg_pool"),
    "volume-layer": (volume_layer, M55, "conv3d max_pool3d avg_pool3d"),
}
"""The last item has the beginnings of the names of the operators that have to be gone."""


class SideBySide(nn.Module):
    """Exporting takes longer than the pass, so one model holds many cases."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        cells = (cell.cell_contents for call, *_ in cases for cell in getattr(call, "__closure__", None) or ())
        self.layers = nn.ModuleList(x for x in (*(call for call, *_ in cases), *cells) if isinstance(x, nn.Module))

    def forward(self, *inputs):
        given = iter(inputs)
        return [call(*(next(given) for _ in shapes)) for call, *shapes in self.cases]


@pytest.mark.parametrize("seed", [0, slow(1)])
@pytest.mark.parametrize("name", CASES)
def test_a_lowering_keeps_the_function(name, seed):
    make, target, gone = CASES[name]
    draw = random.Random(seed)
    torch.manual_seed(seed)
    cases = [make(draw) for _ in range(12 if seed else 5)]
    examples = tuple(torch.randn(shape) for _, *shapes in cases for shape in shapes)
    done = rewritten(name, (SideBySide(cases).eval(), examples), target, samples=2)
    assert (len(done.notes) >= len(cases), done.declined) == (True, [])
    assert [op for op in done.after if op.startswith(tuple(gone.split())) and op != "maximum"] == []
    assert_same_function(done.old_outputs, done.new_outputs, min_db=90)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, 1, 2, return_indices=True, ceil_mode=True),
        nn.AdaptiveMaxPool3d((2, 3, 4), return_indices=True),
    ],
)
def test_a_pool_keeps_its_indices(pool):
    done = rewritten("pool-indices", layer(pool, (1, 3, 7, 6)), "standalone", samples=2)
    assert "argmax" in done.after
    for old, new in zip(done.old_outputs, done.new_outputs, strict=True):
        assert list(map(torch.equal, old, new)) == [True, True]


PADDING = torch.arange(6) >= 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(PADDING, -1e9).amax(-1),
        lambda x: (x + torch.zeros(6).masked_fill(PADDING, -torch.inf)).max(-1)[0],
        lambda x: torch.where(PADDING, torch.inf, x).min(),
    ],
)
def test_a_mask_before_an_extreme_takes_little_range(function):
    done = rewritten("masked-extreme", model(function), M55)
    (note,) = done.notes
    assert 1 < abs(float(note.split()[-1])) < 10
    assert_same_function(done.old_outputs, done.new_outputs)


def test_a_mask_that_shows_in_the_results_stays():
    done = rewritten("masked-extreme", model(lambda x: x.masked_fill(PADDING, -1e9).amax(-2)), M55)
    assert (done.notes, done.declined) == ([], ["its large value shows in the model's results"])
    assert_same_function(done.old_outputs, done.new_outputs)


def test_a_mask_from_integers_picks_between_constants():
    def masked(x):
        places = x.argmax(-1, True)
        return x.masked_fill(places == 0, 0.0), torch.where((places > 2) & (x < 1), x, -x), x * (places[0] < 3)

    done = rewritten("tensor-select", model(masked), U55)
    assert all(x.op == "get_attr" for node in graphs.calls(done.module, "where") for x in node.args[1:])
    assert "masked_fill" not in done.after
    assert_same_function(done.old_outputs, done.new_outputs)


def test_a_new_tensor_that_is_squeezed_in_place_is_a_constant():
    done = rewritten("new-tensor", model(lambda x: x + torch.ones(1, 6).squeeze_(0)), M55)
    assert not any(map(graphs.mutates, graphs.calls(done.module)))
    assert_same_function(done.old_outputs, done.new_outputs)


def test_a_gather_on_the_cpu_gets_codes_and_the_indices_that_its_kernel_takes():
    source = model(lambda x: x.tanh().gather(1, x.argmax(1, True).int()), shape=(2, 6))
    done = rewritten("choice-on-codes", source, U55)
    (gather,) = graphs.calls(done.module, "gather")
    assert [graphs.value(x).dtype for x in gather.all_input_nodes] == [torch.int8, torch.int64]
    assert_same_function(done.old_outputs, done.new_outputs)


def test_only_zeros_and_ones_are_taken_for_a_mask():
    assert not rewritten("integer-mask", model(lambda x: x * x.argmax(-1, True)), M55).notes


def test_what_costs_much_more_says_so():
    (unrolled,) = rewritten("recurrent-layer", layer(nn.GRU(2, 2), (4, 1, 2)), M55).notes
    assert unrolled.endswith("operators in place of one")
    dense = rewritten("reduction", model(lambda x: x.cumsum(1), shape=(1, 40)), M55).notes
    assert dense == ["1,600 weights in place of 0, 40 multiplications for each element"]
    assert rewritten("transposed-convolution", layer(nn.ConvTranspose1d(2, 2, 4, 2, 1), (1, 2, 8)), M55).notes == [None]


def test_what_would_explode_is_refused():
    done = rewritten("reduction", model(lambda x: x.cumsum(1), shape=(1, 2000)), M55)
    assert (done.after, done.declined) == (["cumsum"], ["it would take a matrix of 2,000 by 2,000"])
    stacked = layer(nn.GRU(2, 2, 2), (2, 1, 2))
    with pytest.raises(StageError, match="unrolled into 4 steps") as refusal:
        rewritten("recurrent-layer", stacked, M55, most_steps=3)
    assert refusal.value.hint.endswith("most_steps to 4")
    assert rewritten("recurrent-layer", stacked, M55, most_steps=4).notes


def test_a_relu_goes_before_the_shuffle():
    source = layer(nn.Sequential(nn.ConvTranspose1d(2, 2, 2, 2), nn.BatchNorm1d(2), nn.ReLU()), (1, 2, 4))
    assert rewritten("transposed-convolution", source, M55).after[:2] == ["conv1d", "relu"]


def test_what_the_target_has_or_the_spec_keeps_is_left_alone():
    assert not rewritten("normalization", layer(nn.GroupNorm(2, 4)), U55).notes
    assert not rewritten("transposed-convolution", layer(nn.ConvTranspose2d(2, 2, 2, 2), (1, 2, 4, 4)), U55).notes
    kept = rewritten("normalization", layer(nn.LayerNorm(4), (1, 4)), M55, kept=["layer_norm"])
    assert (kept.after, kept.declined) == (["layer_norm"], ["the spec keeps it in float"])


@pytest.mark.parametrize("target", [M55, slow(U55)])
def test_a_choice_on_codes_is_the_same_choice(target):
    def choices(linear, x):
        y = linear(x)
        return y.argmax(-1), y.argmin(1), -y.topk(2)[0], y > 0.25, y <= -0.1, y >= 100, y < 100, y == 0, y != 0.123

    done = rewritten("choice-on-codes", model(choices, nn.Linear(6, 6)), target)
    assert len(done.notes) == 9
    for old, new in zip(done.old_outputs, done.new_outputs, strict=True):
        assert list(map(torch.equal, old, new)) == [True] * 9


@pytest.mark.parametrize("text", [slow(text) for text in zoo("variants").VARIANTS])
def test_the_lowerings_together_keep_the_function(text):
    *earlier, last = (name for name, fix in catalog().items() if fix.point == "float")
    done = rewritten(last, zoo("variants").variant(text), U55, earlier=earlier, samples=2)
    assert_same_function(done.float_outputs, done.new_outputs, min_db=90)
