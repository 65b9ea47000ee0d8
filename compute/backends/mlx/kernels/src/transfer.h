// Between the host and a CUDA card. `low` and `high` are an address.

// Holds up MLX's stream until the copy stream has written a mark, which wraps at 2^16.
#define WAIT(reached, mark)                                                \
  for (const long long began = clock64(); short(*(reached) - (mark)) < 0;) \
    if (clock64() - began > PATIENCE) __trap();

#if DOES == 1
// Tells the host where `out` lies.
*at_address<void*>(low, high) = out;

#elif DOES == 2
// From pinned host memory. `after` only places the kernel in a compiled graph.
const int i = group.x * members + member;
const volatile uint* words = at_address<const volatile uint>(low, high);
if (i < count) out[i] = words[i];
if (i == 0 && (reached_low || reached_high)) {
  const int mark = words[count];
  WAIT(at_address<const volatile int>(reached_low, reached_high), mark)
}

#elif DOES == 3
// To pinned host memory: a word for `mark`, then both arrays as floats. A lone block writes the
// mark when it has finished, for a host that watches it.
float* values = at_address<float>(low, high) + 1;
for (int i = group.x * members + member; i < a_count + b_count; i += gridDim.x * members)
  values[i] = i < a_count ? float(a[i]) : float(b[i - a_count]);
__threadfence_system();
BARRIER();
if (gridDim.x == 1 && member == 0) *at_address<volatile int>(low, high) = mark;

#else
WAIT(at_address<const volatile int>(low, high), mark)
#endif
