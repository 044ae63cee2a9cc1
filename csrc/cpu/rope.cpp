// Moves heads between one packed tensor and separate strided q, k and v, rotating q and k on the
// way. The arguments are those of ../cuda/rope.cu.
#include "threads.h"

namespace {

struct Heads {
  void* data;
  int64_t position_stride, sample_stride, head_stride;
};

struct Rope {
  void* packed;
  Heads q, k, v;
  const float *cos, *sin;
  int64_t positions, samples, groups, queries_per_group, width, half;
  bool interleaved, to_packed;
  float direction;
};

template <class T>
INLINE void turn(const T* from, T* to, const float* cos, const float* sin, const Rope& a) {
  if (!a.interleaved) {
    each_vector(0, a.half, [&](int64_t i, auto n) {
      const Vec x = load(from + i, n), y = load(from + a.half + i, n);
      const Vec cosine = load(cos + i, n), sine = load(sin + i, n) * a.direction;
      store(to + i, n, x * cosine - y * sine);
      store(to + a.half + i, n, y * cosine + x * sine);
    });
    return;
  }
  each_vector(0, 2 * a.half, [&](int64_t i, auto n) {
    const Vec x = load(from + i, n);
    const Vec cosines = load(cos + i / 2, n / 2), sines = load(sin + i / 2, n / 2) * a.direction;
    Vec partner, cosine, sine;
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) {
      partner[j] = x[j ^ 1], cosine[j] = cosines[j / 2];
      sine[j] = j % 2 ? sines[j / 2] : -sines[j / 2];
    }
    store(to + i, n, x * cosine + partner * sine);
  });
}

int run(const Rope& a, int64_t dtype, int64_t threads) {
  const int64_t slots = a.queries_per_group + (a.k.data ? 2 : 0);
  const int64_t token_width = a.groups * slots * a.width;
  return dispatch(dtype, [&](auto* type) {
    using T = ELEMENT(type);
    each_row(a.positions * a.samples, token_width, threads, [=](int64_t token) {
      const int64_t position = token / a.samples, sample = token % a.samples;
      T* packed = (T*)a.packed + token * token_width;
      for (int64_t group = 0; group < a.groups; ++group) {
        for (int64_t slot = 0; slot < slots; ++slot, packed += a.width) {
          const bool is_q = slot < a.queries_per_group, is_v = slot > a.queries_per_group;
          const Heads& heads = is_q ? a.q : is_v ? a.v : a.k;
          T* split = (T*)heads.data + position * heads.position_stride +
                     sample * heads.sample_stride +
                     (is_q ? group * a.queries_per_group + slot : group) * heads.head_stride;
          const T* from = a.to_packed ? split : packed;
          T* to = a.to_packed ? packed : split;
          const int64_t turned = is_v ? 0 : 2 * a.half;
          if (turned) turn(from, to, a.cos + position * a.half, a.sin + position * a.half, a);
          if (turned < a.width) memcpy(to + turned, from + turned, (a.width - turned) * sizeof(T));
        }
      }
    });
  });
}

}  // namespace

extern "C" int rope_split(void* packed, const float* cos, const float* sin, void* q, void* k,
                          void* v, int64_t dtype, int64_t positions, int64_t samples,
                          int64_t groups, int64_t queries_per_group, int64_t width, int64_t half,
                          int64_t interleaved, int64_t threads) {
  auto dense = [&](void* data, int64_t heads) {
    return Heads{data, samples * heads * width, heads * width, width};
  };
  return run({packed, dense(q, groups * queries_per_group), dense(k, groups), dense(v, groups), cos,
              sin, positions, samples, groups, queries_per_group, width, half, interleaved != 0,
              false, 1.f},
             dtype, threads);
}

extern "C" int rope_pack(void* q, void* k, void* v, const float* cos, const float* sin,
                         void* packed, int64_t dtype, int64_t positions, int64_t samples,
                         int64_t groups, int64_t queries_per_group, int64_t width, int64_t half,
                         int64_t interleaved, int64_t direction, int64_t q0, int64_t q1, int64_t q2,
                         int64_t k0, int64_t k1, int64_t k2, int64_t v0, int64_t v1, int64_t v2,
                         int64_t threads) {
  return run({packed, {q, q0, q1, q2}, {k, k0, k1, k2}, {v, v0, v1, v2}, cos, sin, positions,
              samples, groups, queries_per_group, width, half, interleaved != 0, true,
              float(direction)},
             dtype, threads);
}
