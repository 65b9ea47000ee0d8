#include "../kernels.h"
#ifdef BUILDS_X86_BFLOAT16
#define TARGET __attribute__((target(AVX512 ",avx512bf16")))
#include "avx512bf16.h"

/* Only AMD's CPUs run this. On Zen 5, a non-temporal prefetch reads as fast as any other, and
 * leaves the interpreter in the caches. Two runs read faster than four. */
#define STREAM_AHEAD 7168
#define STREAM_LOCALITY 0
#define BFLOAT16_RUNS 2
#include "../ops/products.h"

const Bfloat16 bfloat16_avx512bf16 = {"avx512bf16", init_pairs, &by_vectors};
#endif
