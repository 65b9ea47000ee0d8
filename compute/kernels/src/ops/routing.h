/* Scores a row's experts, and chooses and weighs the best. */
#pragma once

#include "elementwise.h"

FUNCTION void shares_of(const Routing *rule, const float *logits, size_t count, float *out) {
    if (rule->shares == ROOT_SOFTPLUS_SHARES)
        for (size_t i = 0; i < count; i++) out[i] = sqrtf(softplus(logits[i]));
    else
        FOR_VECTORS(i, left, count) {
            vf x = load_part(logits + i, left);
            store_part(out + i, left, rule->shares == SIGMOID_SHARES ? sigmoid(x) : x);
        }
}

/* A NaN ranks first, so that it reaches the logits, which are checked. */
INLINE float rank_of(float score) { return score == score ? score : INFINITY; }

/* Fills `top` with the `count` highest ranks, the highest first. */
INLINE void highest(const float *scores, size_t size, size_t count, float *top) {
    for (size_t i = 0; i < size; i++) {
        if (i >= count && scores[i] <= top[count - 1]) continue;
        size_t at = least(i, count - 1);
        for (; at && top[at - 1] < rank_of(scores[i]); at--) top[at] = top[at - 1];
        top[at] = rank_of(scores[i]);
    }
}

/* The places of the `count` highest scores, in rising order. Of equal ones the earliest wins. */
FUNCTION void best_places(const float *scores, size_t size, size_t count, float *room,
                          intptr_t *places) {
    highest(scores, size, count, room);
    const float lowest = room[count - 1];
    size_t ties = 0;
    for (size_t i = 0; i < count; i++) ties += room[i] == lowest;
    for (size_t i = 0; i < size; i++) {
        if (scores[i] < lowest) continue;
        bool tied = rank_of(scores[i]) == lowest;
        if (!tied || ties) *places++ = i, ties -= tied;
    }
}

FUNCTION void drop_groups(const Route *op, float *scores) {
    const size_t groups = op->rule.groups, size = op->experts / groups;
    float *sums = op->room, two[2];
    for (size_t g = 0; g < groups; g++) {
        highest(scores + g * size, size, 2, two);
        sums[g] = two[0] + two[1];
    }
    best_places(sums, groups, op->rule.top_groups, sums + groups, op->kept_groups);
    for (size_t g = 0, kept = 0; g < groups; g++)
        if (kept < op->rule.top_groups && op->kept_groups[kept] == (intptr_t)g)
            kept++;
        else
            for (size_t i = 0; i < size; i++) scores[g * size + i] = -INFINITY;
}

FUNCTION void weigh(const Route *op, const float *logits, const float *scores,
                    const intptr_t *chosen, float *weights) {
    const Routing *rule = &op->rule;
    const bool softmax = rule->shares == SOFTMAX_SHARES;
    float total = 0;
    for (size_t k = 0; k < rule->top_k; k++) weights[k] = (softmax ? scores : logits)[chosen[k]];
    if (softmax) {
        const float *among = rule->normalize ? weights : scores;
        size_t count = rule->normalize ? rule->top_k : op->experts;
        float top = 0;
        highest(among, count, 1, &top);
        for (size_t i = 0; i < count; i++) total += expf(among[i] - top);
        for (size_t k = 0; k < rule->top_k; k++) weights[k] = expf(weights[k] - top);
    } else {
        shares_of(rule, weights, rule->top_k, weights);
        for (size_t k = 0; k < rule->top_k; k++) total += weights[k];
        total = rule->normalize ? total + 1e-20f : 1;
    }
    for (size_t k = 0; k < rule->top_k; k++) weights[k] = rule->scale * weights[k] / total;
}

FUNCTION void route(const Route *op) {
    const size_t experts = op->experts, top_k = op->rule.top_k;
    for (size_t row = 0; row < op->rows; row++) {
        const float *logits = op->logits + row * experts;
        float *scores = op->scores + (op->chosen ? 0 : row * experts);
        shares_of(&op->rule, logits, experts, scores);
        if (op->bias)
            FOR_VECTORS(i, left, experts)
                store_part(scores + i, left,
                           load_part(scores + i, left) + load_part(op->bias + i, left));
        if (op->rule.top_groups < op->rule.groups) drop_groups(op, scores);
        if (!op->chosen) continue;
        intptr_t *chosen = op->chosen + row * top_k;
        float *weights = op->weights + row * top_k;
        if (!op->listed) best_places(scores, experts, top_k, weights, chosen);
        weigh(op, logits, scores, chosen, weights);
    }
}
