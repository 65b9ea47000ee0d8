/* Every kernel, compiled once for each instruction set.
 *
 * The order of the arithmetic for an output depends only on the operands' widths, and in attention
 * on the query's position. It never depends on the number of rows, nor on threads, tiles or
 * addresses. So work may be split into items between any two outputs, but never inside a sum. */
#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "experts.h"
#include "lanes.h"
#include "linear.h"
#include "pack.h"
#include "routing.h"
#include "scan.h"

const Isa ISA = {
    .name = ISA_NAME,
    .init = init,
    .linear = linear,
    .lookup = lookup,
    .pack = pack,
    .head_linear = head_linear,
    .lane_products = lane_products,
    .experts = experts,
    .combine = combine,
    .norm = norm,
    .glu = glu,
    .mix = mix,
    .rotate = rotate,
    .conv = conv,
    .attention = attention,
    .delta = delta,
    .route = route,
    .scan = scan,
};
