"""Which constants hold the same values, and so which layers share their weights.

A file stores equal constants once, whatever tensors hold them. So the copies of a layer in several signatures share
their weights, as do a decoder's head and its table of tokens. A change for one reader alone stores them twice.
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from quantkit.graph.constants import storage_key
from quantkit.graph.model import Model, Op, Tensor
from quantkit.graph.pages import release_pages
from quantkit.kernels import Array
from quantkit.ops.layers import layer_of

# Constants are told apart by a hash of this many leading values, which is one page of a mapped file.
_HASHED_VALUES = 1024
# Those with equal hashes are compared this many values at a time, so that the comparison takes little memory.
_COMPARED_VALUES = 1 << 22


def weight_readers(model: Model) -> dict[Op, list[Op]]:
    """For each layer with float weights, all the ops that read those values, itself among them, in order."""
    original = originals(model)
    readers: dict[Tensor, list[Op]] = defaultdict(list)
    for op in model.ops():
        for tensor in dict.fromkeys(op.operands):
            if tensor in original:
                readers[original[tensor]].append(op)
    layers = filter(None, map(layer_of, model.ops()))
    return {layer.op: readers[original[layer.weights]] for layer in layers if layer.weights in original}


def originals(model: Model) -> dict[Tensor, Tensor]:
    """For each float constant that an op reads, the first constant with the same values, in any shape.

    A constant that repeats one value, such as an averaging filter, equals another only by chance, so it is its own.
    The parts of a language model are separate files, and share nothing.
    """
    parts = {tensor: one.part for one in model.signatures if one.part for tensor in one.subgraph.tensors()}
    operands = dict.fromkeys(tensor for op in model.ops() for tensor in op.operands)
    constants = (tensor for tensor in operands if tensor.data is not None and tensor.size and tensor.is_float)
    by_memory: dict[Hashable, Tensor] = {}
    by_hash: dict[Hashable, list[Tensor]] = defaultdict(list)
    found = {}
    for tensor in constants:
        head = np.ascontiguousarray(tensor.values.flat[:_HASHED_VALUES])
        if head.min() == head.max() and tensor.values.min() == tensor.values.max():
            found[tensor] = tensor
            continue
        memory = parts.get(tensor), storage_key(tensor)
        if memory not in by_memory:
            by_memory[memory] = _first_equal(tensor, by_hash[parts.get(tensor), tensor.size, zlib.crc32(head.data)])
        found[tensor] = by_memory[memory]
    return found


def _first_equal(tensor: Tensor, candidates: list[Tensor]) -> Tensor:
    """The candidate with the tensor's values. If there is none, the tensor becomes a candidate itself."""
    for candidate in candidates:
        if _are_equal(tensor.values.reshape(-1), candidate.values.reshape(-1)):
            return candidate
    candidates.append(tensor)
    return tensor


def _are_equal(first: Array, second: Array) -> bool:
    if first.ctypes.data == second.ctypes.data:
        return True
    chunks = (slice(start, start + _COMPARED_VALUES) for start in range(0, first.size, _COMPARED_VALUES))
    are_equal = all(np.array_equal(first[chunk], second[chunk]) for chunk in chunks)
    release_pages(first)
    release_pages(second)
    return are_equal
