/* Every kernel, compiled once for each instruction set.
 *
 * The arithmetic behind an output depends on the operands' widths, and in attention on its own
 * position. It never depends on the number of rows, nor on threads, tiles or addresses. So work may
 * be cut into items anywhere between outputs, but never inside a sum. */
#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "experts.h"
#include "linear.h"
#include "pack.h"
#include "scan.h"

const Isa ISA = {
    .name = ISA_NAME,
    .init = init,
    .linear = linear,
    .lookup = lookup,
    .pack = pack,
    .head_linear = head_linear,
    .experts = experts,
    .combine = combine,
    .norm = norm,
    .glu = glu,
    .mix = mix,
    .rotate = rotate,
    .conv = conv,
    .attention = attention,
    .delta = delta,
    .scan = scan,
};
