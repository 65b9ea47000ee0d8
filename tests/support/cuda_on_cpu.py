"""Our CUDA kernels on a machine with no card: the same source, built by g++.

Each thread of a block is a coroutine, which yields while it waits at a barrier.
"""

import ctypes
import subprocess

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends.mlx.cuda import compiler

RUNTIME = r"""
#include <algorithm>
#include <cmath>
#include <cstring>
#include <ucontext.h>
#include <utility>
#include <vector>
using std::max; using std::min;
#define __device__
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
struct uint4 { unsigned x, y, z, w; };
struct float4 { float x, y, z, w; };
struct float2 { float x, y; };
#define __global__
#define __launch_bounds__(n)
static uint4 threadIdx, blockIdx, blockDim, gridDim;
static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float widen(unsigned h) {
  return __uint_as_float((h & 0x8000) << 16 | (h & 0x7FFF) << 13) * 0x1p112f;
}
static float2 halves(unsigned bits) { return {widen(bits & 0xFFFF), widen(bits >> 16)}; }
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
CALL = """
template <typename... Types, size_t... N>
static void call(void (*function)(Types...), std::index_sequence<N...>) {
  function(*static_cast<Types*>(arguments[N])...);
}
template <typename... Types> static void call(void (*function)(Types...)) {
  call(function, std::index_sequence_for<Types...>());
}
static void kernel() { call(NAME); }
"""


def install(monkeypatch, folder):
    def compile_kernel(macros):
        library = folder / f"{macros['NAME']}.so"
        flags = [f"-D{name}={value}" for name, value in macros.items()]
        flags += ["-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(
            ["g++", *flags], input=RUNTIME + compiler.SOURCE + CALL, text=True, check=True
        )
        return bytes(library)

    def run(compiled_source, inputs, output_shapes, output_dtypes, scalars, grid, threadgroup, **_):
        outputs = list(map(mx.ones, output_shapes, output_dtypes))
        arrays = [np.array(mx.contiguous(array).view(mx.uint8)) for array in [*inputs, *outputs]]
        values = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        values += map(ctypes.c_int, scalars)
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        threads = min(grid[0], threadgroup[0])
        library = ctypes.CDLL(compiled_source.decode())
        library.launch(pointers, -(-grid[0] // threads), grid[1], threads)
        return [
            mx.array(a).view(t) for a, t in zip(arrays[len(inputs) :], output_dtypes, strict=True)
        ]

    monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", run)
