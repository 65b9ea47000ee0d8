/* Every kernel, compiled once for each instruction set.
 *
 * The arithmetic behind an output depends on the operands' shapes and on nothing else. So work may
 * be cut into items anywhere between outputs, but a sum is never cut by thread, tile or address. */
#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "experts.h"
#include "linear.h"
#include "scan.h"

const Isa ISA = {
    .name = ISA_NAME,
    .init = init,
    .linear = linear,
    .head_linear = head_linear,
    .experts = experts,
    .combine = combine,
    .norm = norm,
    .glu = glu,
    .mix = mix,
    .rope = rope,
    .conv = conv,
    .attention = attention,
    .delta = delta,
    .scan = scan,
};
