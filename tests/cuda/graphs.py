"""One graph that reaches every stage and every operation of the generated kernels."""

import numpy as np

from ortdata import losses
from ortdata._autodiff import LOWERINGS, Call, Mode, gradients
from ortdata._autodiff.rules.attention import AttentionSettings, ScoreTables, attention
from ortdata._autodiff.rules.convolution import convolve
from ortdata._autodiff.rules.layer_norm import standardised
from ortdata._autodiff.rules.windows import Slide
from ortdata._backends.native.table import BFLOAT16
from ortdata._ir import Graph


class Sample:
    """Outputs by name, and feeds for them. No size is a multiple of a team or of a block."""

    def __init__(self, dtype):
        self.graph, self.outputs, self.feeds = Graph(), {}, {}
        self._dtype, self._rng = np.dtype(dtype), np.random.RandomState(0)
        self._fill()

    def _fill(self):
        for add in self._products, self._sums, self._rows, self._moves, self._chains, self._pools:
            add()
        if self._dtype == np.float32:
            self._single_precision()
            self._integers()

    def _given(self, values):
        self.feeds[name := f"x{len(self.feeds)}"] = values
        return self.graph.input(name, values.dtype, values.shape)

    def _floats(self, *shape, spoilt=False):
        values = self._rng.normal(size=shape).astype(self._dtype)
        if spoilt:
            values.flat[[1, values.size // 2, -1]] = np.nan, -np.inf, np.inf
        return self._given(values)

    def _add(self, name, y, *by):
        grads = gradients(y * self._floats(*y.shape), by) if by else []
        self.outputs |= {f"{name} {index}": x for index, x in enumerate([y, *grads])}

    def _products(self):
        x, w, b = self._floats(13, 37), self._floats(21, 37), self._floats(21)
        self._add("layer", x.op("Gemm", w, b, transB=1, alpha=0.5).op("Relu"), x, w, b)
        self._add("batched", self._floats(3, 1, 7, 5) @ self._floats(4, 5, 17))
        self._add("deep", self._floats(2, 9001).op("Gemm", self._floats(9001, 3), self._floats(3)))
        x, w, b = self._floats(130, 110), self._floats(110, 90), self._floats(90)
        self._add("large layer", x.op("Gemm", w, b, beta=2.0).op("Tanh"), x, w, b)
        q, k = (self._floats(2, 90, 3, 31).transpose(0, 2, 1, 3) for _ in range(2))
        self._add("large scores", q @ k.swap_last_axes())

    def _sums(self):
        x = self._floats(37, 5, 67)
        self._add("outer and inner", x.sum([0, 2]))
        self._add("middle", x.mean(1))
        self._add("transposed products", (x * self._floats(37, 5, 67)).transpose(2, 0, 1).sum(2))
        self._add("long columns", self._floats(1201, 35).sum(0))
        self._add("long rows", self._floats(3, 20_011).reduce("ReduceSumSquare", 1))

    def _rows(self):
        self._add("softmax", self._floats(9, 301).op("Softmax", axis=-1))
        self._add("log softmax", self._floats(5, 3, 19).op("LogSoftmax", axis=1))
        self._add("spoilt softmax", self._floats(7, 9, spoilt=True).op("Softmax", axis=-1))
        for rows, classes in (301, 3), (3, 1500):
            x, labels = self._floats(rows, classes), self._rng.randint(classes, size=rows)
            self._add(
                f"{classes} classes", losses.CrossEntropy()._values(x, self._given(labels))[0], x
            )
        for centre in True, False:
            x = self._floats(3, 7, 85)
            self._add(f"norm {centre}", standardised(x, -1, 1e-5, centre=centre), x)

    def _moves(self):
        x, indices = self._floats(3, 13, 21), self._given(self._rng.randint(-13, 13, (5, 9)))
        self._add("gather", x.op("Gather", indices, axis=1), x)
        parts = [x.transpose(0, 2, 1), x.slice(1, 12, -99, -1).swap_last_axes()]
        self._add("concat", self.graph.concat(parts, 1))
        self._add("pad", x.op("Pad", [0, 2, -1, 0, 1, 3]))
        self._add("many elements", self._floats(523, 1) * self._floats(1, 509))

    def _chains(self):
        x, b = self._floats(7, 9, 11, spoilt=True), self._floats(9, 1)
        for op in "Abs Cos Exp Log Neg Relu Sigmoid Sign Sin Sqrt Tanh".split():  # noqa: SIM905
            self._add(op, x.op(op))
        self._add("arithmetic", (x * x - b) / abs(b) ** b + x * b)
        self._add("choices", (x > b).where(x.maximum(0.5), (x >= 1).where(b, x.minimum(-np.inf))))
        self._add("extremes", self.graph.concat([x.maximum(b), x.minimum(b)], 0))
        self._add("truth", ~x.equals(b) & (x < 0))

    def _convolution(self, name, shape, filters, groups, *axes):
        """An axis is its kernel, stride, dilation and two pads."""
        window = [Slide(n, *axis) for n, axis in zip(shape[2:], axes, strict=True)]
        x, b = self._floats(*shape), self._floats(filters)
        w = self._floats(filters, shape[1] // groups, *(slide.kernel for slide in window))
        self._add(name, convolve(x, w, window, groups, b), x, w, b)

    def _pools(self):
        for name, attributes in {
            "apart": {"kernel_shape": [2, 2], "strides": [2, 2]},
            "overlapping": {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]},
            "dilated": {"kernel_shape": [2, 3], "dilations": [3, 2], "strides": [1, 2]},
        }.items():
            # Whole numbers, so that there are ties.
            x = self._given(self._rng.randint(5, size=(2, 3, 9, 8)).astype(self._dtype))
            attributes = {"auto_pad": "NOTSET"} | attributes
            call = Call(self.graph, Mode(training=True), 0, "MaxPool", [x], [], attributes, 1)
            self._add(f"pool {name}", LOWERINGS["", "MaxPool"](call)[0], x)

    def _single_precision(self):
        self._convolution("groups", (2, 6, 7, 5), 4, 2, (3, 1, 2, 2, 1), (2, 1, 1, 0, 3))
        self._convolution("depthwise", (3, 5, 19), 5, 5, (5, 1, 1, 2, 2))
        x = self._floats(19, 67)
        self._add("erf", x.op("Erf") + (x * 50).op("Softplus"))
        for approximate in "none", "tanh":
            self._add(f"gelu {approximate}", x.op("Gelu", approximate=approximate), x)
        narrow = (x * 3).cast(BFLOAT16)
        self._add("rounded", narrow.cast(np.float32))
        self._add("stored narrow", narrow.transpose(1, 0).cast(np.float32) * 2)

    def _integers(self):
        words = self._given(self._rng.randint(-(2**62), 2**62, 300))
        mixed = (words.op("BitwiseXor", words / 2**15) * 0x735A2D97).op("BitwiseAnd", 2**32 - 1)
        low = mixed.op("BitwiseOr", 1).cast(np.int32)
        self._add("hash", low.reshape([300, 1]) * low.slice(0, 0, 7))
        self._add("range", self.graph.arange(70_001) - words.slice(0, 0, 1))


class TensorCoreSample(Sample):
    """Matmuls in each layout and shape of tile, convolutions, and attention with each setting."""

    def __init__(self):
        super().__init__(np.float32)

    def _fill(self):
        x, w, b = self._floats(37, 45), self._floats(21, 45), self._floats(21)
        self._add("layer", x.op("Gemm", w, b, transB=1, alpha=0.5).op("Tanh"), x, w, b)
        self._add("deep", self._floats(5, 2001).op("Gemm", self._floats(2001, 3), self._floats(3)))
        self._add("wide", self._floats(3, 1, 300, 9) @ self._floats(2, 9, 290))
        self._convolution("convolution", (2, 6, 9, 7), 10, 2, (3, 1, 2, 2, 1), (2, 1, 1, 0, 1))
        self._attention("plain", (1, 2, 2), 131, 70, 12, 5, ScoreTables(), AttentionSettings(0.3))
        bias = np.where(self._rng.rand(2, 1, 19, 35) < 0.3, -np.inf, self._rng.rand(35))
        bias[0, 0, 3] = -np.inf
        words = (self._rng.randint(-(2**31), 2**31, x, np.int32) for x in ((2, 4, 19, 1), 35))
        tables = np.float32(bias), np.float32(self._rng.rand(19, 35) < 0.9), *words
        settings = AttentionSettings(0.2, 3.0, True, -(2**30), 4 / 3)
        tables = ScoreTables(*map(self._given, tables))
        self._attention("masked", (2, 4, 2), 19, 35, 8, 16, tables, settings)

    def _attention(self, name, heads, queries, keys, depth, width, tables, settings):
        rows, heads, groups = heads
        shapes = (queries, heads, depth), (keys, groups, depth), (keys, groups, width)
        inputs = [self._floats(rows, *shape) for shape in shapes]
        y = attention(*(x.transpose(0, 2, 1, 3) for x in inputs), tables, settings)
        self._add(f"{name} attention", y, *inputs, *[tables.bias] * (tables.bias is not None))
