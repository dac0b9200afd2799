"""Random torch modules, as chains of small blocks from and to `(rows, steps, width)`.

A block is a function of a `Parts`, from which it draws its choices and weights. It gives the
forward function, and sets `parts.width` if it changes that.
"""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F

BLOCKS = {}
WIDTHS = (1, 2, 3, 4, 4, 6, 8)


class Parts(nn.Module):
    def __init__(self, width, seed):
        super().__init__()
        self.width, self.seed, self.pick = width, seed, random.Random(seed).choice
        self.layers, self.weights = nn.ModuleList(), nn.ParameterList()

    def layer(self, module):
        self.layers.append(module)
        return module

    def linear(self, outputs=None, inputs=None):
        bias = self.pick([True, True, False])
        return self.layer(nn.Linear(inputs or self.width, outputs or self.width, bias))

    def weight(self, *shape):
        """Gives a function, since an exporter swaps the parameters as it traces."""
        index = len(self.weights)
        self.weights.append(nn.Parameter(torch.randn(shape) * 0.5))
        return lambda: self.weights[index]

    def widen(self):
        """Draw the next width, and give the old and the new."""
        old, self.width = self.width, self.pick(WIDTHS)
        return old, self.width


class Chain(nn.Module):
    """`blocks` holds (name, seed) pairs, any of which may be left out.

    With a `mask`, the steps whose first feature is low are padding: attention around the blocks
    does not see them, and pooling leaves them out. A "causal" one hides later steps too.
    """

    def __init__(self, width, blocks, pooled, mask=None):
        super().__init__()
        self.parts, self.functions, self.pooled, self.mask = nn.ModuleList(), [], pooled, mask
        self.before = mask and nn.Linear(width, 3 * width)
        for name, seed in blocks:
            self.parts.append(Parts(width, seed))
            self.functions.append(BLOCKS[name](self.parts[-1]))
            width = self.parts[-1].width
        self.after = mask and nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        is_real = x[:, :, :1] > -0.4
        x = self._attended(self.before, x, is_real)
        for function in self.functions:
            x = function(x)
        if self.mask:
            # A block may have changed the number of steps.
            steps, given = torch.arange(x.shape[1]), torch.arange(is_real.shape[1])
            is_real = is_real[:, steps.minimum(given.max())]
        x = self._attended(self.after, x, is_real)
        if self.mask and self.pooled:
            return self.head((x * is_real).sum(1) / is_real.sum(1).clamp(min=1))
        return self.head(x.mean(1) if self.pooled else x)

    def _attended(self, projection, x, is_real):
        if not self.mask:
            return x
        is_seen, steps = is_real.transpose(1, 2), torch.arange(x.shape[1])
        if self.mask == "causal":
            is_seen = is_seen & (steps <= steps[:, None])
        q, k, v = projection(x).chunk(3, -1)
        # Low enough to swallow any score, in float64 too.
        return x + (q @ k.transpose(1, 2) + (~is_seen).to(x.dtype) * -1e30).softmax(-1) @ v


def block(function):
    BLOCKS[function.__name__] = function
    return function


def channels_first(function):
    return lambda x: function(x.transpose(1, 2)).transpose(1, 2)


ACTIVATIONS = [
    *(F.relu, F.gelu, F.silu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.softsign, F.leaky_relu),
    *(F.hardswish, F.hardsigmoid, F.hardtanh, F.logsigmoid, F.tanhshrink, F.relu6),
    *(torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.erf, torch.atan, torch.neg),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: x.clamp(-0.7, 0.4),
    lambda x: (x * x + 1).log(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: 1 / (x.abs() + 1),
    lambda x: x.tanh() ** 3,
    lambda x: (-x * x).exp(),
    lambda x: torch.where(x > 0.1, x, 0.3 * x),
    lambda x: x.masked_fill(x < -0.2, 0.5),
    lambda x: 2 - x / 3,
]
PAIRINGS = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    torch.minimum,
    lambda a, b: a + a * b.sigmoid(),
    lambda a, b: a * 0.5 + b,
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(b > 0, a, b),
]
REDUCTIONS = [
    torch.sum,
    torch.mean,
    torch.amax,
    torch.amin,
    torch.logsumexp,
    lambda x, axis, keepdim: x.max(axis, keepdim)[0],
    lambda x, axis, keepdim: (x * x + 1).norm(2, axis, keepdim),
    lambda x, axis, keepdim: x.var(axis, unbiased=False, keepdim=keepdim),
    lambda x, axis, keepdim: x.tanh().prod(axis, keepdim),
]


@block
def linear(p):
    inputs, outputs = p.widen()
    return p.linear(outputs, inputs)


@block
def activation(p):
    return p.pick(ACTIVATIONS)


@block
def dense(p):
    first, second = linear(p), p.pick(ACTIVATIONS[:3])
    return lambda x: second(first(x))


@block
def branch(p):
    first, second, pair = p.linear(), p.linear(p.pick([1, p.width])), p.pick(PAIRINGS)
    return lambda x: pair(h := first(x), second(h))


@block
def residual(p):
    inner, function, pair = p.linear(), p.pick(ACTIVATIONS), p.pick(PAIRINGS[:3])
    return lambda x: pair(x, inner(function(x)))


@block
def applied_twice(p):
    layer = p.linear()
    return lambda x: layer(layer(x).tanh())


@block
def broadcast_weight(p):
    shape = p.pick([(), (p.width,), (1,), (1, p.width), (1, 1, p.width), (1, 1, 1)])
    weight, pair, swap = p.weight(*shape), p.pick(PAIRINGS[:5]), p.pick([False, True])
    return lambda x: pair(weight(), x) if swap else pair(x, weight())


@block
def reduction(p):
    reduce, axis, pair = p.pick(REDUCTIONS), p.pick([0, 1, 1, 2, -1]), p.pick(PAIRINGS[1:3])
    if p.pick([False, True]):
        return lambda x: pair(x, reduce(x, axis, True).tanh())
    return lambda x: pair(x, reduce(x, axis, False).unsqueeze(axis).tanh())


@block
def along_an_axis(p):
    function = p.pick([torch.softmax, torch.log_softmax, torch.cumsum, lambda x, a: x.flip(a)])
    axis = p.pick([1, 2, -1])
    return lambda x: function(x, axis)


@block
def normalisation(p):
    scale, shift = (p.weight(p.width) for _ in range(2))

    def by_hand(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()

    function = p.pick(
        [
            by_hand,
            lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
            lambda x: F.normalize(x * x + 0.5, dim=-1),
        ]
    )
    return lambda x: function(x) * scale() + shift()


@block
def layer_norm(p):
    return p.layer(nn.LayerNorm(p.width, 0.05, p.pick([True, True, False])))


@block
def channel_norm(p):
    norm = p.pick(
        [
            nn.BatchNorm1d(p.width, 0.05),
            nn.GroupNorm(p.pick([1, 2 - p.width % 2]), p.width, 0.05),
            # With equal slopes, TorchScript writes the same file as for one layer used twice.
            nn.PReLU(p.width, 0.1 + p.seed / 5000),
        ]
    )
    # After a Conv, an exporter would fold the norm's weights into new ones.
    return channels_first(nn.Sequential(nn.Tanh(), p.layer(norm)))


@block
def convolution(p):
    (inputs, outputs), kernel, dilation = p.widen(), p.pick([1, 2, 3]), p.pick([1, 1, 2])
    settings = {"stride": p.pick([1, 1, 2]), "dilation": dilation, "bias": p.pick([True, False])}
    settings["groups"] = p.pick([1, 2 - (inputs % 2 or outputs % 2)])
    if p.pick([True, True, False]):
        layer = nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2 * dilation, **settings)
    else:
        layer = nn.ConvTranspose1d(inputs, outputs, kernel, **settings)
    return channels_first(p.layer(layer))


@block
def image(p):
    # With 16 channels, the runtime keeps frozen convolutions in a blocked layout.
    channels = p.pick([2, 3, 16])
    between = p.pick(
        [
            nn.ReLU(),
            nn.MaxPool2d(3, 1, 1),
            nn.AvgPool2d(3, 1, 1, count_include_pad=p.pick([True, False])),
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            nn.Sequential(nn.Upsample(scale_factor=2), nn.AvgPool2d(2)),
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.MaxPool2d(2)),
        ]
    )
    first, last = nn.Conv2d(1, channels, 3, padding=1), nn.Conv2d(channels, 1, 1)
    stack = p.layer(nn.Sequential(first, between, last))
    return lambda x: stack(x.unsqueeze(1)).squeeze(1)


@block
def pooling(p):
    kind, kernel = p.pick([nn.MaxPool1d, nn.AvgPool1d]), p.pick([2, 3])
    return channels_first(kind(kernel, p.pick([1, 2]), 1))


@block
def resized(p):
    mode = p.pick(["nearest", "bilinear", "bicubic"])
    corners = None if mode == "nearest" else p.pick([True, False])

    def forward(x):
        planes = x.unsqueeze(1).permute(0, 3, 1, 2)
        larger = F.interpolate(planes, scale_factor=(2.0, 2.0), mode=mode, align_corners=corners)
        return larger.permute(0, 2, 3, 1).mean(1)

    return forward


@block
def recurrent(p):
    (inputs, outputs), both = p.widen(), p.pick([False, False, True])
    kind = p.pick([nn.LSTM, nn.GRU, nn.RNN])
    layer = p.layer(kind(inputs, outputs, batch_first=True, bidirectional=both))
    p.width *= 1 + both
    return lambda x: layer(x)[0]


@block
def learnt_first_state(p):
    inputs, outputs = p.widen()
    layer = p.layer(p.pick([nn.GRU, nn.RNN])(inputs, outputs, batch_first=True))
    state = p.weight(1, 1, outputs)
    return p.pick(
        [
            lambda x: layer(x, state().expand(-1, x.shape[0], -1).contiguous())[0],
            lambda x: layer(x, state().repeat(1, x.shape[0], 1))[0],
        ]
    )


@block
def stacked_rows(p):
    """Two views of each row go through one layer together."""
    layer = p.linear()
    halves = p.pick(
        [
            lambda h, rows: h.chunk(2),
            lambda h, rows: (h[:rows], h[rows:]),
            lambda h, rows: h.reshape(2, rows, *h.shape[1:]).unbind(),
        ]
    )
    return lambda x: torch.mul(*halves(layer(torch.cat([x, x.cos()])), x.shape[0]))


@block
def one_head(p):
    width, weight = p.width, p.weight(1, p.width, p.width)

    def forward(x):
        heads = x.mean(1).reshape(x.shape[0], 1, width)
        return x + torch.einsum("bhd,hde->be", heads, weight()).unsqueeze(1)

    return forward


@block
def copied_layer(p):
    first = p.linear()
    second = p.layer(copy.deepcopy(first))
    return lambda x: second(first(x).tanh())


@block
def lengths(p):
    """Square roots, which a row of zeros takes at 0."""
    scale = p.weight(p.width)
    length = p.pick(
        [
            lambda h: h.norm(2, -1, keepdim=True),
            lambda h: torch.cat([h, -h], -1).std(-1, keepdim=True),
            lambda h: F.cosine_similarity(h, F.normalize(h.cos() + 2, dim=-1), -1, 1e-6)[..., None],
        ]
    )
    return lambda x: x + length(x * scale())


@block
def attention(p):
    heads, causal, fused = p.pick([1, 2]), p.pick([False, True]), p.pick([False, True])
    project, p.width = p.linear(3 * heads * 2), heads * 2

    def forward(x):
        rows, steps, _ = x.shape
        q, k, v = project(x).reshape(rows, steps, 3, heads, 2).permute(2, 0, 3, 1, 4)
        if fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        else:
            scores, places = q @ k.transpose(-1, -2) / 1.4, torch.arange(steps)
            hidden = places[:, None] < places
            mixed = (scores.masked_fill(hidden, -torch.inf) if causal else scores).softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(rows, steps, heads * 2)

    return forward


@block
def products(p):
    vector, matrix = p.weight(p.width), p.weight(p.width, p.width)
    function = p.pick(
        [
            lambda x: (x @ vector()).unsqueeze(-1),
            lambda x: (vector() @ x.transpose(1, 2)).unsqueeze(-1),
            lambda x: ((x.transpose(1, 2) @ x).transpose(1, 2) @ vector()).unsqueeze(1) / 8,
            lambda x: (x.transpose(0, 1) @ matrix()).transpose(0, 1),
            lambda x: (matrix() @ x.transpose(1, 2)).transpose(1, 2),
            lambda x: torch.einsum("bsi,bti,btj->bsj", x, x.tanh(), x) / 8,
            lambda x: torch.einsum("bsi,ji->bsj", x, matrix()),
            lambda x: (x @ x.transpose(1, 2)).tril().tanh() @ x,
        ]
    )
    return lambda x: x + function(x).tanh() * vector() + x @ matrix()


@block
def steps_sliced(p):
    return p.pick(
        [
            lambda x: x[:, ::2],
            lambda x: x[:, ::3],
            lambda x: x[:, -2:],
            lambda x: x[:, :3],
            lambda x: x[:, -1:] * x,
            lambda x: x[:, 0].unsqueeze(1) + x,
            lambda x: torch.cat([x[:, 1:], x[:, :1]], 1) - 0.5 * x,
            lambda x: torch.cat([x, x.tanh()], 1)[:, 1::2],
            lambda x: x.roll(1, 1) * x,
            lambda x: x.repeat(1, 2, 1),
            lambda x: x.transpose(1, 2)[..., ::2].transpose(1, 2),
        ]
    )


@block
def columns(p):
    width = p.width
    picks = [p.pick(range(-width, width)) for _ in range(3)]
    function, p.width = p.pick(
        [
            (lambda x: x[..., ::2], (width + 1) // 2),
            (lambda x: x[..., picks], 3),
            (lambda x: x[..., -1:], 1),
            (lambda x: torch.cat([x, x * x], -1), 2 * width),
            (lambda x: torch.stack([x, x.sin()], -1).flatten(2), 2 * width),
            (lambda x: sum(part.tanh() for part in x.split(1, -1)), 1),
            (lambda x: x.repeat_interleave(2, -1), 2 * width),
        ]
    )
    return function


@block
def ranked(p):
    project, p.width = p.linear(4), 2
    function = p.pick(
        [
            lambda h: h.topk(2)[0],
            lambda h: h.gather(2, h.topk(2, largest=False)[1]),
            lambda h: F.glu(h),
            lambda h: torch.mul(*h.chunk(2, -1)),
        ]
    )
    # The offsets keep equal columns, which rank in any order, apart.
    return lambda x: function(project(x) + torch.arange(4) * 0.01)


@block
def padded(p):
    ends, mode = p.pick([(1, 0), (0, 2), (1, 1)]), p.pick(["constant", "replicate"])
    return channels_first(lambda x: F.pad(x, ends, mode) + 0.03)


@block
def reshaped(p):
    width, layer = p.width, p.linear()
    return p.pick(
        [
            lambda x: layer(x.reshape(-1, width)).reshape(x.shape),
            lambda x: layer(x.transpose(1, 2).reshape(x.shape[0], -1, width)),
            lambda x: layer(x.permute(1, 0, 2)).permute(1, 0, 2),
            lambda x: layer(x.mean(1)).unsqueeze(1).expand_as(x) * x,
        ]
    )


@block
def class_token(p):
    token = p.weight(1, 1, p.width)
    return lambda x: torch.cat([token().expand(x.shape[0], -1, -1), x], 1)


@block
def positions(p):
    width, table = p.width, p.weight(1, 2, 3, p.width)

    def learned(x):
        planes = table().permute(0, 3, 1, 2) + 0 * x.mean()
        fitted = F.interpolate(planes, (1, x.shape[1]), mode="bicubic")
        return x + fitted.permute(0, 2, 3, 1).reshape(1, -1, width)

    def looked_up(x):
        return x + table().reshape(6, width)[torch.arange(x.shape[1]) % 6]

    return p.pick([learned, looked_up])
