"""Random CNNs with every kind of op that runs in stripes, and some that do not."""

import numpy as np

from quantkit.graph import codes
from tests.builder import Net, join, reshape


class RandomCnn:
    def __init__(self, seed):
        self.net = Net(seed=seed)
        self.random = np.random.default_rng(seed)
        height = self.pick(1, 1, 9, 12, 16, 21)
        self.shape = (self.pick(1, 1, 1, 2), height, self.pick(40, 57) if height == 1 else self.pick(8, 13, 16), 4)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def build(self):
        x = self.convolution(self.net.input(self.shape))
        outputs = []
        blocks = (self.convolution, self.depthwise, self.pool, self.pad, self.residual, self.branches, self.gate)
        for _ in range(self.random.integers(3, 7)):
            x = self.pick(*blocks, self.activation, self.grouped, self.side_by_side, self.dense)(x)
            x = self.as_signal(x) if 1 in x.shape[1:3] and self.pick(True, False) else x
            outputs += [x] * (self.random.random() < 0.12)
        return self.net.build(*outputs, self.convolution(x))

    def window(self, x, keeps_size, dilates=True):
        """The options of a sliding op, its kernel's sides and those of its output."""
        is_same = keeps_size or self.pick(True, False)
        options = {"padding": codes.SAME if is_same else codes.VALID}
        kernel, sides = [], []
        for axis, size in zip("HW", x.shape[1:3], strict=True):
            length, dilation = self.pick(1, 2, 3, 3, 5), self.pick(1, 1, 2) if dilates else 1
            stride = 1 if keeps_size or size < 8 or dilation > 1 else self.pick(1, 1, 2, 3)
            if (length - 1) * dilation >= size:
                length = 1
            options |= {f"stride{axis}": stride} | ({f"dilation{axis}Factor": dilation} if dilates else {})
            kernel.append(length)
            sides.append(-(-(size if is_same else size - (length - 1) * dilation) // stride))
        return options, kernel, sides

    def layer(self, kind, x, weights, width, sides, options):
        options["fusedActivationFunction"] = self.pick(0, codes.RELU, codes.RELU6)
        bias = self.net.normal(width, scale=0.3)
        return self.net(kind, x, weights, bias, shape=(x.shape[0], *sides, width), **options)

    def convolution(self, x, width=None, groups=1):
        options, kernel, sides = self.window(x, keeps_size=width is not None)
        width, depth = width or self.pick(4, 8, 16), x.shape[3] // groups
        weights = self.net.normal(width, *kernel, depth, scale=(np.prod(kernel) * depth / 2) ** -0.5)
        return self.layer("CONV_2D", x, weights, width, sides, options)

    def grouped(self, x):
        return self.convolution(x, groups=2)

    def depthwise(self, x):
        options, kernel, sides = self.window(x, keeps_size=False)
        options["depthMultiplier"] = self.pick(1, 1, 2)
        width = x.shape[3] * options["depthMultiplier"]
        weights = self.net.normal(1, *kernel, width, scale=np.prod(kernel) ** -0.5)
        return self.layer("DEPTHWISE_CONV_2D", x, weights, width, sides, options)

    def pool(self, x):
        options, (height, width), sides = self.window(x, keeps_size=False, dilates=False)
        kind = self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        shape = (x.shape[0], *sides, x.shape[3])
        return self.net(kind, x, shape=shape, filterHeight=height, filterWidth=width, **options)

    def pad(self, x):
        margins = [[0, 0], *self.random.integers(0, 3, (2, 2)).tolist(), [0, self.pick(0, 4)]]
        shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
        if self.pick(True, False):
            return self.net("PAD", x, margins, shape=shape)
        return self.net("PADV2", x, margins, np.float32(0.5), shape=shape)

    def activation(self, x):
        kind = self.pick("LOGISTIC", "HARD_SWISH", "TANH", "PRELU", "MUL", "pieces")
        if kind == "pieces":
            return self.net("MUL", x, self.net("TANH", self.net("LOG", self.net("ADD", self.net("EXP", x), 1.0))))
        return self.net(kind, x, *[self.net.normal(1, 1, x.shape[3])] * (kind in ("PRELU", "MUL")))

    def residual(self, x):
        return self.net(self.pick("ADD", "SUB", "MAXIMUM"), x, self.convolution(self.convolution(x, 16), x.shape[3]))

    def branches(self, x):
        return join(self.net, 3, *(self.convolution(x, 4) for _ in range(self.pick(2, 3))))

    def side_by_side(self, x):
        """Two wide branches in a wasteful order."""
        wide = [self.convolution(x, 16) for _ in range(2)]
        return self.net("ADD", *(self.convolution(branch, 4) for branch in wide))

    def dense(self, x):
        return self.net.dense(x, self.pick(8, 16))

    def as_signal(self, x):
        """Through three axes and back, as converters write one-dimensional layers."""
        batch, length, channels = x.shape[0], max(x.shape[1:3]), x.shape[3]
        x = self.net("MUL", reshape(self.net, x, batch, length, channels), self.net.normal(channels))
        x = self.net("PAD", self.net("TANH", x), [[0, 0], [3, 0], [0, 0]], shape=(batch, length + 3, channels))
        axis = self.pick(1, 2)
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        return self.net("EXPAND_DIMS", x, axis, shape=shape)

    def gate(self, x):
        means = self.net("MEAN", x, [1, 2], shape=(x.shape[0], 1, 1, x.shape[3]), keepDims=True)
        return self.net("MUL", x, self.net("LOGISTIC", self.convolution(means, x.shape[3])))
