// The frame of every kernel that computes out = formula(x + bias, other) element by element. Its
// arguments and formulas are those of ../cuda/pointwise.cuh, on vectors.
#pragma once

#include "dropout.h"
#include "threads.h"

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(-x)); }

template <class Formula, class T>
void pointwise(const T* x, const T* bias, const T* other, const uint64_t* seed, T* out,
               float* partials, T* sums, int64_t rows, int64_t width, int64_t parts, double p,
               int64_t threads) {
  constexpr int kIns = Formula::kIns, kOuts = Formula::kOuts;
  if (sums) {
    memset(partials, 0, parts * kOuts * width * sizeof(float));
  } else {
    parts = std::min(rows, 4 * threads);
  }
  each_row(rows, width, parts, threads, [=](int64_t part, int64_t row) {
    const RowDropout dropout(seed, p, row);
    each_vector(0, width, [=](int64_t at, auto n) {
      Vec inputs[kIns], outputs[kOuts];
      for (int i = 0; i < kIns; ++i) {
        inputs[i] = load(x + (row * kIns + i) * width + at, n);
        if (bias) inputs[i] += load(bias + i * width + at, n);
      }
      if (Formula::kDrops) inputs[0] = dropout.apply(at, inputs[0]);
      Formula::apply(inputs, other ? load(other + row * width + at, n) : Vec{}, outputs);
      for (int i = 0; i < kOuts; ++i) {
        if (out) store(out + (row * kOuts + i) * width + at, n, outputs[i]);
        if (sums) add_to(partials + (part * kOuts + i) * width + at, n, outputs[i]);
      }
    });
  });
  if (sums) finish_sums(partials, sums, parts, kOuts * width);
}

#define EXPORT_POINTWISE(name, Formula)                                                        \
  extern "C" int name(const void* x, const void* bias, const void* other, const uint64_t* seed, \
                      void* out, float* partials, void* sums, int64_t dtype, int64_t rows,     \
                      int64_t width, int64_t parts, double p, int64_t threads) {               \
    return dispatch(dtype, [&](auto* type) {                                                   \
      using T = ELEMENT(type);                                                                 \
      pointwise<Formula>((const T*)x, (const T*)bias, (const T*)other, seed, (T*)out, partials, \
                         (T*)sums, rows, width, parts, p, threads);                            \
    });                                                                                        \
  }
