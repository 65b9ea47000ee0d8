/* Sums across lanes, and the transcendental functions, good to a few units in the last place. */
#pragma once

/* The sums of the lanes of a, b, c and d. All four are added up in the same order. */
INLINE f4 sum4(vf a, vf b, vf c, vf d) {
    vf ab = SHUFFLE4(a, b, 0, 4, 1, 5) + SHUFFLE4(a, b, 2, 6, 3, 7);
    vf cd = SHUFFLE4(c, d, 0, 4, 1, 5) + SHUFFLE4(c, d, 2, 6, 3, 7);
    return fold(SHUFFLE4(ab, cd, 0, 1, 4, 5) + SHUFFLE4(ab, cd, 2, 3, 6, 7));
}

/* To the nearest, and ties to even. */
INLINE vf round_bfloat16(vf x) {
    vu bits = (vu)x;
    return choose(x == x, (vf)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000), x);
}

INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }

INLINE float largest(vf x) {
    x = larger(x, SHUFFLE4(x, x, 2, 3, 0, 1));
    x = larger(x, SHUFFLE4(x, x, 1, 0, 3, 2));
    float top = x[0];
    UNROLL for (int lane = 4; lane < LANES; lane += 4) top = x[lane] > top ? x[lane] : top;
    return top;
}

INLINE float sum(vf x) {
    f4 p = fold(x);
    return (p[0] + p[2]) + (p[1] + p[3]);
}

INLINE float dot(const float *a, const float *b, size_t size) {
    vf total[4] = {{0}};
    size_t i = 0;
    for (; i + 4 * LANES <= size; i += 4 * LANES) {
        UNROLL for (int j = 0; j < 4; j++)
            total[j] = madd(load(a + i + j * LANES), load(b + i + j * LANES), total[j]);
    }
    for (; i < size; i += LANES)
        total[0] = madd(load_part(a + i, size - i), load_part(b + i, size - i), total[0]);
    return sum((total[0] + total[1]) + (total[2] + total[3]));
}

/* e^x = power · (1 + result), for x <= 88. Where e^x would be subnormal, power is 0. */
INLINE vf exp_parts(vf x, vf *power) {
    vi vanishes = x < -87.0f;
    x = choose(vanishes, splat(0), x);
    vf shifted = madd(x, splat(1.44269504f), splat(0x1.8p23f)); /* an integer in the low bits */
    vf n = shifted - 0x1.8p23f;
    vf r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), x));
    vf series = madd(r, splat(1.0f / 5040), splat(1.0f / 720));
    series = madd(r, series, splat(1.0f / 120));
    series = madd(r, series, splat(1.0f / 24));
    series = madd(r, series, splat(1.0f / 6));
    series = madd(r, series, splat(0.5f));
    *power = (vf)(((vu)shifted + 127) << 23 & ~(vu)vanishes);
    return madd(r * r, series, r);
}

INLINE vf exponential(vf x) {
    vf power, rest = exp_parts(x, &power);
    return madd(power, rest, power);
}

INLINE vf minus_abs(vf x) { return (vf)((vu)x | 0x80000000); }

INLINE vf sigmoid(vf x) {
    vf e = exponential(minus_abs(x));
    return choose(x < 0.0f, e, splat(1)) / (e + 1.0f);
}

INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/* Computed from e^x − 1, which keeps its precision near zero. */
INLINE vf hyperbolic_tan(vf x) {
    vf power, rest = exp_parts(2.0f * minus_abs(x), &power);
    vf e = madd(power, rest, power - 1.0f);
    return (vf)(((vu)(e / (e + 2.0f)) & 0x7fffffff) | ((vu)x & 0x80000000));
}

INLINE vf gated(vf gate, vf up, Activation f) {
    if (f.kind == SWIGLU) return gate * sigmoid(gate) * up;
    if (f.kind == SIGMOID) return sigmoid(gate) * up;
    if (f.kind == SUM) return f.a * gate + up;
    if (f.kind == SITU) {
        vf bounded_gate = f.a * hyperbolic_tan(gate * (1 / f.a));
        return bounded_gate * sigmoid(gate) * (f.b * hyperbolic_tan(up * (1 / f.b)));
    }
    gate = choose(gate > f.a, splat(f.a), gate);
    up = choose(up > f.a, splat(f.a), choose(up < -f.a, splat(-f.a), up));
    return gate * sigmoid(f.b * gate) * (up + f.c);
}
