// Counter-based dropout. The mask is a function of the seed and the position, so backward makes it
// again and nothing is stored. The seed is in device memory, where a CUDA graph cannot freeze it.
#pragma once

#include "pack.cuh"

// Philox-4x32 with 7 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
DEVICE void philox(uint64_t key, uint64_t counter, uint32_t (&c)[4]) {
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
  c[0] = uint32_t(counter), c[1] = uint32_t(counter >> 32), c[2] = c[3] = 0;
  UNROLL for (int round = 0; round < 7; ++round) {
    const uint64_t a = uint64_t(0xD2511F53u) * c[0], b = uint64_t(0xCD9E8D57u) * c[2];
    c[0] = uint32_t(b >> 32) ^ c[1] ^ k0, c[1] = uint32_t(b);
    c[2] = uint32_t(a >> 32) ^ c[3] ^ k1, c[3] = uint32_t(a);
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
}

struct Dropout {
  const uint64_t* seed;  // null: keep everything
  uint32_t threshold;    // an element is kept if its 16 random bits reach this
  float scale;
  int64_t packs_per_row;

  Dropout(const void* seed, double p, int64_t width)
      : seed(static_cast<const uint64_t*>(seed)),
        threshold(uint32_t(p * 65536 + 0.5)),
        scale(p < 1 ? float(1 / (1 - p)) : 0.f),
        packs_per_row(ceil_div(width, kPack)) {}

  DEVICE uint64_t key() const { return seed ? *seed : 0; }

  // Drops from the pack that starts at `column`.
  DEVICE void apply(uint64_t key, int64_t row, int64_t column, Floats& values) const {
    if (!seed) return;
    uint32_t random[4];
    philox(key, row * packs_per_row + uint64_t(column) / kPack, random);
    UNROLL for (int j = 0; j < kPack; ++j) {
      const uint32_t bits = j % 2 ? random[j / 2] >> 16 : random[j / 2] & 0xffff;
      values[j] *= bits >= threshold ? scale : 0.f;
    }
  }
};
