/* Runs the kernels of one instruction set, SERVED, for a Python that cannot load them.
 *
 * A request is a list of byte strings: the kernel's name, its numbers as doubles, and its arrays.
 * The reply is the arrays again. Each array ends at an unreadable page. An argument names the
 * instructions for rounded products, which are among BFLOAT16. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernels.h"

#define PAGE 65536
#define MOST 512

static const Isa *const isa = &SERVED;
static const Bfloat16 *const offered[] = {BFLOAT16, NULL};
static const Multiplier *bfloat16;

static size_t mapped_bytes(size_t size) { return (size + PAGE - 1) / PAGE * PAGE + PAGE; }

static size_t read_size(void) {
    uint64_t size;
    if (fread(&size, sizeof size, 1, stdin) != 1) exit(0);
    return size;
}

static void *read_string(size_t size) {
    size_t bytes = mapped_bytes(size);
    char *end = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    end += bytes - PAGE;
    if (mprotect(end, PAGE, PROT_NONE) || fread(end - size, 1, size, stdin) != size) exit(1);
    return end - size;
}

static Form form(const double *n) {
    Form made;
    if (!make_form(&made, n[0], n[1], n[2], n[3], n[4])) exit(1);
    return made;
}

static size_t sizes[MOST];
static void *strings[MOST];

static Planes planes(void **a) {
    return (Planes){{a[0], a[1], a[2]}, .escapes = sizes[a + 2 - strings] / 4};
}

/* Each has three planes, and two numbers: its first row and its rows. */
static const Tile *tiles(void **a, const double *n, size_t count) {
    static Tile list[MOST];
    for (size_t i = 0; i < count; i++) {
        list[i] = (Tile){planes(a + 3 * i), n[2 * i], n[2 * i + 1]};
        list[i].planes.first_row = list[i].first_row;
    }
    return list;
}

static void run(Pool *pool, const char *name, const double *n, void **a, size_t count) {
    float *out = a[count - 1];
    if (!strcmp(name, "linear")) {
        const Tile *list = tiles(a + 1, n + 7, count / 3);
        Precision precision = {n[0], bfloat16};
        isa->linear(pool, &(Linear){a[0], n[1], form(n + 2), list, count / 3, out, precision});
    } else if (!strcmp(name, "lookup")) {
        isa->lookup(pool, &(Lookup){form(n), planes(a), a[3], n[5], out});
    } else if (!strcmp(name, "lane_products")) {
        LaneJob job = {planes(a + 1), 0, 0};
        isa->lane_products(pool, &(LaneProducts){a[0], n[0], form(n + 1), &job, 1, a[4], out});
    } else if (!strcmp(name, "pack")) {
        size_t *escapes = a[count - 1], wave = count / 3 - 1;
        *escapes = isa->pack(pool, &(Pack){form(n), tiles(a + 3, n + 5, wave), wave, *escapes,
                                           planes(a).escapes, a[0], a[1], a[2]});
    } else if (!strcmp(name, "head_linear")) {
        isa->head_linear(pool, &(HeadLinear){a[0], n[0], n[1], n[2], n[3], n[4], form(n + 5),
                                             planes(a + 1), out});
    } else if (!strcmp(name, "experts")) {
        Expert list[MOST];
        for (size_t i = 0; i < count / 10; i++) {
            void **e = a + 1 + 10 * i;
            list[i] = (Expert){planes(e), planes(e + 3), planes(e + 6), e[9], n[21 + i]};
        }
        isa->experts(pool, &(Experts){a[0], n[0], form(n + 1), form(n + 6), form(n + 11),
                                      {n[16], n[17], n[18], n[19]}, list, count / 10, out,
                                      {n[20], bfloat16}});
    } else if (!strcmp(name, "combine")) {
        isa->combine(pool, &(Combine){a[0], a[1], n[0], n[1], n[2], out, n[3]});
    } else if (!strcmp(name, "norm")) {
        isa->norm(pool, &(Norm){a[0], a[1], count == 4 ? a[2] : NULL, n[0], n[1], n[2], out});
    } else if (!strcmp(name, "glu")) {
        isa->glu(pool, &(Glu){a[0], a[1], n[0], {n[1], n[2], n[3], n[4]}, out});
    } else if (!strcmp(name, "mix")) {
        isa->mix(pool, &(Mix){(const float *const *)a + 1, a[0], count - 2, n[0], n[1], n[2], out});
    } else if (!strcmp(name, "rotate")) {
        Heads x = {a[0], n[1] * n[2], n[2], n[2]};
        isa->rotate(pool, &(Rotate){x, n[0], n[1], n[3], n + 5, n[4], out});
    } else if (!strcmp(name, "conv")) {
        isa->conv(pool, &(Conv){a[0], a[1], a[2], n[0], n[1], n[2], a[3], out});
    } else if (!strcmp(name, "attention")) {
        Heads k = {a[1], n[3] * n[4], n[4], n[4]}, v = {a[2], n[3] * n[5], n[5], n[5]};
        isa->attention(pool, &(Attention){a[0], k, v, n[0], n[2], n[1], n[3], n[6], n[7],
                                          count == 5 ? a[3] : NULL, out});
    } else if (!strcmp(name, "delta")) {
        isa->delta(pool, &(Delta){a[0], a[1], a[2], a[3], a[4], a[5], a[6], n[0], n[1], n[2], n[3],
                                  n[4], n[5], a[7], out});
    } else {
        exit(1);
    }
}

int main(int words, char **word) {
    Pool *pool = pool_new(2);
    isa->init();
    for (const Bfloat16 *const *each = offered; words > 1 && *each; each++)
        if (!strcmp((*each)->name, word[1])) (*each)->init(), bfloat16 = (*each)->multiplier;
    for (;;) {
        size_t count = read_size();
        if (count > MOST) return 1;
        for (size_t i = 0; i < count; i++) strings[i] = read_string(sizes[i] = read_size());
        run(pool, strings[0], strings[1], strings + 2, count - 2);
        for (size_t i = 0; i < count; i++) {
            if (i >= 2) fwrite(strings[i], 1, sizes[i], stdout);
            size_t bytes = mapped_bytes(sizes[i]);
            munmap((char *)strings[i] + sizes[i] + PAGE - bytes, bytes);
        }
        fflush(stdout);
    }
}
