"""Real Triton kernels. They run on a GPU, or on the CPU under TRITON_INTERPRET=1."""

import triton
import triton.language as tl


@triton.jit
def bump(x, n, B: tl.constexpr, STEP: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, tl.load(x + at, mask=at < n) + STEP, mask=at < n)


@triton.jit
def write_block_size(out, n, B: tl.constexpr):
    tl.store(out, B)


@triton.jit
def sum_rows(rows, sums, n: tl.constexpr, B: tl.constexpr):
    """The block size decides the order of the additions, and so the last bits of the result."""
    partial = tl.zeros((B,), tl.float32)
    for start in range(0, n, B):
        partial += tl.load(rows + tl.program_id(0) * n + start + tl.arange(0, B))
    tl.store(sums + tl.program_id(0), tl.sum(partial))


@triton.jit
def double_tile(tile):
    """A descriptor made on the device needs scratch memory from the allocator."""
    descriptor = tl.make_tensor_descriptor(tile, [16, 16], [16, 1], [16, 16])
    descriptor.store([0, 0], 2 * descriptor.load([0, 0]))
