// XXH3-64 with seed 0 of each 16 KiB page of a buffer, with the GIL released.
//
// The xxhash package holds the GIL for inputs this small, which would limit a reader's threads to
// one core between them. Only the algorithm's path for long inputs is here, for this one length.
// It uses the vectors that every x86-64 and Arm64 CPU has.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

typedef uint64_t Lanes __attribute__((vector_size(16)));

// The product of the low and the high half of each lane.
#if defined(__x86_64__)
#include <emmintrin.h>
static inline Lanes halves_product(Lanes x) {
    return (Lanes)_mm_mul_epu32((__m128i)x, (__m128i)(x >> 32));
}
#elif defined(__aarch64__)
#include <arm_neon.h>
static inline Lanes halves_product(Lanes x) {
    return (Lanes)vmull_u32(vmovn_u64((uint64x2_t)x), vshrn_n_u64((uint64x2_t)x, 32));
}
#else
#error "only x86-64 and Arm64 are supported"
#endif

enum { PAGE = 16384, BLOCK = 1024, STRIPE = 64, VECTORS = STRIPE / sizeof(Lanes) };

// The constants of the XXH3 specification.
static const uint64_t PRIME32_1 = 0x9E3779B1, PRIME64_1 = 0x9E3779B185EBCA87;
static const Lanes INITIAL[VECTORS] = {
    {0xC2B2AE3D, 0x9E3779B185EBCA87},
    {0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9},
    {0x85EBCA77C2B2AE63, 0x85EBCA77},
    {0x27D4EB2F165667C5, 0x9E3779B1},
};
static const char SECRET[] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c"
    "\xde\xd4\x6d\xe9\x83\x90\x97\xdb\x72\x40\xa4\xa4\xb7\xb3\x67\x1f"
    "\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c"
    "\x3c\x28\x52\xbb\x91\xc3\x00\xcb\x88\xd0\x65\x8b\x1b\x53\x2e\xa3"
    "\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d"
    "\x8a\x51\xe0\x4b\xcd\xb4\x59\x31\xc8\x9f\x7e\xc9\xd9\x78\x73\x64"
    "\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e"
    "\x2b\x16\xbe\x58\x7d\x47\xa1\xfc\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce"
    "\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";
enum { SCRAMBLE_KEY = 128, LAST_STRIPE_KEY = 121, MERGE_KEY = 11 };  // offsets in SECRET

static inline Lanes load(const char *from, int vector) {
    Lanes lanes;
    memcpy(&lanes, from + vector * sizeof lanes, sizeof lanes);
    return lanes;
}

static inline void accumulate(Lanes *sums, const char *stripe, const char *key) {
    __builtin_prefetch(stripe + 2 * BLOCK);
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) {
        Lanes data = load(stripe, v);
        sums[v] += (Lanes){data[1], data[0]} + halves_product(data ^ load(key, v));
    }
}

static uint64_t page_sum(const char *page) {
    Lanes sums[VECTORS];
    memcpy(sums, INITIAL, sizeof sums);
    for (const char *block = page;; block += BLOCK) {
        int last = block == page + PAGE - BLOCK;
        for (int stripe = 0; stripe < BLOCK / STRIPE - last; stripe++)
            accumulate(sums, block + stripe * STRIPE, SECRET + 8 * stripe);
        if (last) break;
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++)
            sums[v] = (sums[v] ^ (sums[v] >> 47) ^ load(SECRET + SCRAMBLE_KEY, v)) * PRIME32_1;
    }
    accumulate(sums, page + PAGE - STRIPE, SECRET + LAST_STRIPE_KEY);

    uint64_t hash = PAGE * PRIME64_1;
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) {
        Lanes keyed = sums[v] ^ load(SECRET + MERGE_KEY, v);
        unsigned __int128 product = (unsigned __int128)keyed[0] * keyed[1];
        hash += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    hash = (hash ^ (hash >> 37)) * 0x165667919E3779F9;
    return hash ^ (hash >> 32);
}

static PyObject *whole_page_sums(PyObject *module, PyObject *data) {
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0) return NULL;
    Py_ssize_t pages = view.len / PAGE;
    PyObject *result = PyBytes_FromStringAndSize(NULL, pages * sizeof(uint64_t));
    if (result) {
        char *out = PyBytes_AS_STRING(result);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t page = 0; page < pages; page++) {
            uint64_t sum = page_sum((const char *)view.buf + page * PAGE);
            memcpy(out + page * sizeof sum, &sum, sizeof sum);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&view);
    return result;
}

static PyMethodDef methods[] = {
    {"whole_page_sums", whole_page_sums, METH_O, "The little-endian sum of each whole page."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_page_sums", NULL, 0, methods};

PyMODINIT_FUNC PyInit__page_sums(void) { return PyModule_Create(&definition); }
