// Scaled, masked softmax with optional dropout. The arguments are those of
// ../cuda/masked_softmax.cu. Only the vectors that hold a visible key are computed.
#include <vector>

#include "dropout.h"
#include "threads.h"

namespace {

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

struct Shape {
  int64_t rows, heads, queries, keys;
  bool causal;
  const int64_t* first_visible;
  int64_t first_stride;
};

// Keys outside [begin, end) are hidden. [from, to) is that range widened to whole vectors.
struct Row {
  int64_t sample, head, query, begin = 0, end, from, to;

  Row(const Shape& shape, int64_t index) {
    const int64_t matrix = index / shape.queries;
    query = index % shape.queries, sample = matrix / shape.heads, head = matrix % shape.heads;
    end = shape.causal ? std::max<int64_t>(query + shape.keys - shape.queries + 1, 0) : shape.keys;
    if (shape.first_visible) {
      begin = std::clamp<int64_t>(shape.first_visible[sample * shape.first_stride + query], 0, end);
    }
    from = begin / kLanes * kLanes;
    to = std::min(shape.keys, (end + kLanes - 1) / kLanes * kLanes);
  }

  template <class T>
  void clear_outside(T* out, int64_t keys) const {
    if (from > 0) memset(out, 0, from * sizeof(T));
    if (to < keys) memset(out + to, 0, (keys - to) * sizeof(T));
  }
};

template <class T>
void forward(const T* scores, const uint64_t* seed, const uint8_t* hidden, T* probs, T* dropped,
             Shape shape, int64_t sample_stride, int64_t head_stride, int64_t query_stride,
             float scale, double p, int64_t threads) {
  const int64_t parts = std::min(shape.rows, 4 * threads), padded = shape.keys + 32;
  std::vector<float> scratch(parts * padded);  // a row in fp32 for each part
  float* const all = scratch.data();
  each_row(shape.rows, shape.keys, parts, threads, [=](int64_t part, int64_t index) {
    const Row row(shape, index);
    const int64_t start = index * shape.keys;
    const int64_t mask_start =
        row.sample * sample_stride + row.head * head_stride + row.query * query_stride;
    float* work = all + part * padded;

    Vec peaks = splat(-FLT_MAX), totals = {};  // finite, so that a hidden row gives zeros
    each_vector(row.from, row.to, [&](int64_t i, auto n) {
      Vec x = load(scores + start + i, n) * scale;
      if (i < row.begin) x = lanes() < int(row.begin - i) ? splat(-INFINITY) : x;
      if (i + kLanes > row.end) x = lanes() < int(row.end - i) ? x : splat(-INFINITY);
      if (hidden) {
        Bytes bytes = {};
        memcpy(&bytes, hidden + mask_start + i, n);
        x = __builtin_convertvector(bytes, Ints) != 0 ? splat(-INFINITY) : x;
      }
      peaks = larger(x, peaks);
      store(work + i, kLanes, x);
    });
    const float peak = max_of(peaks);
    for (int64_t i = row.from; i < row.to; i += kLanes) {
      const Vec x = exponential(load(work + i, kLanes) - peak);
      totals += x;
      store(work + i, kLanes, x);
    }
    const float total = sum_of(totals), share = total == 0 ? 0 : 1 / total;
    const RowDropout dropout(seed, p, index);
    each_vector(row.from, row.to, [=](int64_t i, auto n) {
      const Vec x = load(work + i, kLanes) * share;
      store(probs + start + i, n, x);
      if (dropped) store(dropped + start + i, n, dropout.apply(i, x));
    });
    row.clear_outside(probs + start, shape.keys);
    if (dropped) row.clear_outside(dropped + start, shape.keys);
  });
}

template <class T>
void backward(const T* grads, const T* probs, const uint64_t* seed, T* out, Shape shape,
              float scale, double p, int64_t threads) {
  const int64_t parts = std::min(shape.rows, 4 * threads), padded = shape.keys + 32;
  std::vector<float> scratch(parts * padded);
  float* const all = scratch.data();
  each_row(shape.rows, shape.keys, parts, threads, [=](int64_t part, int64_t index) {
    const Row row(shape, index);
    const int64_t start = index * shape.keys;
    const RowDropout dropout(seed, p, index);
    float* work = all + part * padded;
    Vec totals = {};
    each_vector(row.from, row.to, [&](int64_t i, auto n) {
      const Vec grad = dropout.apply(i, load(grads + start + i, n));
      const Vec weighted = grad * load(probs + start + i, n);
      totals += weighted;
      store(work + i, kLanes, weighted);
    });
    const float total = sum_of(totals);
    each_vector(row.from, row.to, [=](int64_t i, auto n) {
      const Vec centred = load(work + i, kLanes) - load(probs + start + i, n) * total;
      store(out + start + i, n, centred * scale);
    });
    row.clear_outside(out + start, shape.keys);
  });
}

}  // namespace

extern "C" int masked_softmax_forward(const void* scores, const int64_t* first_visible,
                                      const uint64_t* seed, const uint8_t* hidden, void* probs,
                                      void* dropped, int64_t dtype, int64_t rows, int64_t heads,
                                      int64_t queries, int64_t keys, int64_t causal,
                                      int64_t first_stride, int64_t sample_stride,
                                      int64_t head_stride, int64_t query_stride, double scale,
                                      double p, int64_t threads) {
  const Shape shape = {rows, heads, queries, keys, causal != 0, first_visible, first_stride};
  return dispatch(dtype, [&](auto* type) {
    using T = ELEMENT(type);
    forward((const T*)scores, seed, hidden, (T*)probs, (T*)dropped, shape, sample_stride,
            head_stride, query_stride, scale, p, threads);
  });
}

extern "C" int masked_softmax_backward(const void* grads, const void* probs,
                                       const int64_t* first_visible, const uint64_t* seed,
                                       void* out, int64_t dtype, int64_t rows, int64_t heads,
                                       int64_t queries, int64_t keys, int64_t causal,
                                       int64_t first_stride, double scale, double p,
                                       int64_t threads) {
  const Shape shape = {rows, heads, queries, keys, causal != 0, first_visible, first_stride};
  return dispatch(dtype, [&](auto* type) {
    using T = ELEMENT(type);
    backward((const T*)grads, (const T*)probs, seed, (T*)out, shape, scale, p, threads);
  });
}
