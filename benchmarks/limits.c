// What this machine can do at best: each function keeps one core at one limit for a fixed amount of work.
#include <stddef.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4)));

volatile float sink;

// Returns the number of multiply-adds done.
double multiply_adds(long rounds) {
    Vec sums[CHAINS], factor = sink + (Vec){0}, offset = factor + 1;
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; ++i) sums[i] = offset + (float)i;
    for (long round = 0; round < rounds; ++round)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; ++i) sums[i] = sums[i] * factor + offset;
    Vec total = {0};
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; ++i) total += sums[i];
    for (int lane = 0; lane < LANES; ++lane) sink += total[lane] * 0;
    return (double)rounds * CHAINS * LANES;
}

// Reads one word of every cache line, in four streams. Returns the number of bytes covered.
double stream(const long* words, size_t count) {
    const size_t quarter = count / 4;
    long total = 0;
    for (size_t i = 0; i < quarter; i += 64 / sizeof(long))
        total += words[i] + words[i + quarter] + words[i + 2 * quarter] + words[i + 3 * quarter];
    sink = total == 1;
    return (double)count * sizeof(long);
}
