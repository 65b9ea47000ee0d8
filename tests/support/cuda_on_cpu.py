"""`mx.fast.cuda_kernel` for a machine with no card: the same source, built by g++.

Each thread of a block is a coroutine, which yields while it waits at a barrier.
"""

import ctypes
import subprocess
from functools import cache

import mlx.core as mx
import numpy as np

TYPES = {mx.float32: "float", mx.uint32: "unsigned", mx.int32: "int", mx.uint8: "unsigned char"}
TYPES |= {mx.uint64: "unsigned long long"}
RUNTIME = r"""
#include <algorithm>
#include <cmath>
#include <cstring>
#include <ucontext.h>
#include <vector>
using std::max; using std::min;
#define __device__
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
struct uint4 { unsigned x, y, z, w; };
struct float4 { float x, y, z, w; };
struct float2 { float x, y; };
struct __half2 { unsigned short x, y; };
static uint4 threadIdx, blockIdx, blockDim, gridDim;
static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float widen(unsigned h) {
  return __uint_as_float((h & 0x8000) << 16 | (h & 0x7FFF) << 13) * 0x1p112f;
}
static float2 __half22float2(__half2 h) { return {widen(h.x), widen(h.y)}; }
static ucontext_t scheduler, threads[1024];
static bool ended[1024];
struct Barrier {
  unsigned arrived, round;
  void wait(unsigned count) {
    const unsigned before = round;
    if (++arrived == count) arrived = 0, round++;
    while (round == before) swapcontext(&threads[threadIdx.x], &scheduler);
  }
};
static Barrier block, warps[32];
static void __syncthreads() { block.wait(blockDim.x); }
static float __shfl_xor_sync(unsigned, float x, int step) {
  static float values[2][1024];
  Barrier& warp = warps[threadIdx.x / 32];
  float* shown = values[warp.round % 2];
  shown[threadIdx.x] = x;
  warp.wait(32);
  return shown[threadIdx.x ^ step];
}
static void** arguments;
static void kernel();
static void thread() { kernel(); ended[threadIdx.x] = true; }
extern "C" void launch(void** given, unsigned blocks_x, unsigned blocks_y, unsigned count) {
  static std::vector<char> stacks(1024 << 15);
  arguments = given, blockDim.x = count, gridDim.y = blocks_y;
  for (blockIdx.y = 0; blockIdx.y < blocks_y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < blocks_x; blockIdx.x++) {
      for (unsigned n = 0; n < count; n++) {
        getcontext(&threads[n]);
        threads[n].uc_stack = {&stacks[n << 15], 0, 1 << 15};
        threads[n].uc_link = &scheduler, ended[n] = false;
        makecontext(&threads[n], thread, 0);
      }
      while (std::count(ended, ended + count, false))
        for (unsigned n = 0; n < count; n++)
          if (!ended[n]) threadIdx.x = n, swapcontext(&scheduler, &threads[n]);
    }
}
"""


def emulation(folder):
    @cache
    def build(source):
        library = folder / f"{abs(hash(source))}.so"
        flags = ["-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(["g++", *flags], input=source, text=True, check=True)
        return ctypes.CDLL(library)

    def cuda_kernel(name, input_names, output_names, body, header):
        def run(inputs, output_shapes, output_dtypes, grid, threadgroup, template=()):
            lines = [
                f"using {key} = {TYPES[value]};"
                if isinstance(value, mx.Dtype)
                else f"constexpr int {key} = {value};"
                for key, value in template
            ]
            outputs = list(map(mx.ones, output_shapes, output_dtypes))
            arrays = []
            for key, array in zip(input_names + output_names, inputs + outputs, strict=True):
                lines.append(f"auto {key} = ({TYPES[array.dtype]}*)arguments[{len(arrays)}];")
                lines.append(f"auto {key}_shape = (int*)arguments[{len(arrays) + 1}];")
                arrays += [np.array(array, order="C"), np.array(array.shape, np.int32)]
            source = f"{RUNTIME}{header}static void kernel() {{{''.join(lines)}{body}}}"
            pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
            threads = min(grid[0], threadgroup[0])
            build(source).launch(pointers, -(-grid[0] // threads), grid[1], threads)
            return [mx.array(array) for array in arrays[2 * len(inputs) :: 2]]

        return run

    return cuda_kernel
