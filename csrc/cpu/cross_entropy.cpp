// Cross-entropy over one shard of the vocabulary, which holds the ids from `first` on. Only its
// first `valid` columns count.
#include "threads.h"

extern "C" int cross_entropy_statistics(const void* logits, const int64_t* targets,
                                        float* logsumexp, float* target_logit, int64_t dtype,
                                        int64_t rows, int64_t width, int64_t first, int64_t valid,
                                        int64_t threads) {
  return dispatch(dtype, [&](auto* type) {
    each_row(rows, width, threads, [=](int64_t row) {
      const auto* x = (const ELEMENT(type)*)logits + row * width;
      Vec peaks = splat(-FLT_MAX);
      each_vector(0, valid, [&](int64_t i, auto n) {
        peaks = larger(first_lanes(load(x + i, n), n, -INFINITY), peaks);
      });
      const float peak = max_of(peaks);
      double total = 0;  // in stretches, or a large vocabulary's small terms are rounded away
      for (int64_t begin = 0; begin < valid; begin += 1024) {
        Vec totals = {};
        each_vector(begin, std::min(valid, begin + 1024), [&](int64_t i, auto n) {
          totals += first_lanes(exponential(load(x + i, n) - peak), n, 0);
        });
        total += sum_of(totals);
      }
      logsumexp[row] = peak + std::log(total);
      const int64_t target = targets[row] - first;
      target_logit[row] = target >= 0 && target < valid ? load(x + target, 1)[0] : 0;
    });
  });
}

extern "C" int cross_entropy_gradient(const float* logsumexp, const int64_t* targets,
                                      const float* weights, void* logits, int64_t dtype,
                                      int64_t rows, int64_t width, int64_t first, int64_t valid,
                                      int64_t threads) {
  return dispatch(dtype, [&](auto* type) {
    each_row(rows, width, threads, [=](int64_t row) {
      auto* x = (ELEMENT(type)*)logits + row * width;
      const float level = logsumexp[row], weight = weights[row];
      const int64_t target = targets[row] - first;
      const bool here = target >= 0 && target < valid;
      const Vec hot = here ? (exponential(load(x + target, 1) - level) - 1.f) * weight : Vec{};
      each_vector(0, valid, [=](int64_t i, auto n) {
        store(x + i, n, exponential(load(x + i, n) - level) * weight);
      });
      if (here) store(x + target, 1, hot);
      memset(x + valid, 0, (width - valid) * sizeof *x);
    });
  });
}
