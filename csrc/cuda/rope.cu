// Moves heads between one packed tensor and separate strided q, k and v, rotating q and k on the
// way. Packed is [s, b, groups, queries_per_group + 2, d], or without the 2 if k is null.
#include "pack.cuh"

struct Heads {
  void* data;
  int64_t position_stride, sample_stride, head_stride;
};

struct Rope {
  void* packed;
  Heads q, k, v;
  const float *cos, *sin;  // [s, half]
  unsigned samples, groups, queries_per_group, slots, units;
  int width, half;
  bool interleaved, to_packed;
  float direction;  // -1 turns back, which is the backward pass
};

// A block takes one token. A thread takes a unit of one head: eight pairs that turn together, or
// sixteen of the elements that are only copied.
template <class T, bool Whole>
__global__ void __launch_bounds__(512) rope_kernel(Rope a) {
  const int64_t position = blockIdx.x / a.samples, sample = blockIdx.x % a.samples;
  const int turning_units = (a.half + kPack - 1) / kPack;
  for (unsigned item = threadIdx.x; item < a.groups * a.slots * a.units; item += blockDim.x) {
    const unsigned head = item / a.units, group = head / a.slots, slot = head % a.slots;
    const int unit = item % a.units;
    const bool is_q = slot < a.queries_per_group, is_v = slot > a.queries_per_group;
    auto find = [&](const Heads& heads, int64_t index) {
      return (T*)heads.data + position * heads.position_stride + sample * heads.sample_stride +
             index * heads.head_stride;
    };
    T* split = is_q   ? find(a.q, group * a.queries_per_group + slot)
               : is_v ? find(a.v, group)
                      : find(a.k, group);
    T* packed = (T*)a.packed + (blockIdx.x * int64_t(a.groups * a.slots) + head) * a.width;
    const T* from = a.to_packed ? split : packed;
    T* to = a.to_packed ? packed : split;

    const bool turns = unit < turning_units;
    int at[2], left[2];
    if (turns && !a.interleaved) {
      at[0] = unit * kPack, at[1] = at[0] + a.half;
      left[0] = left[1] = a.half - at[0];
    } else {
      at[0] = turns ? unit * 2 * kPack : 2 * a.half + (unit - turning_units) * 2 * kPack;
      at[1] = at[0] + kPack;
      left[0] = (turns ? 2 * a.half : a.width) - at[0], left[1] = left[0] - kPack;
    }
    Pack<T> raw[2] = {};
    UNROLL for (int i = 0; i < 2; ++i) {
      if (left[i] > 0) raw[i] = load<Whole>(from + at[i], left[i]);
    }
    if (turns && !is_v) {
      Floats cos, sin, x[2];
      const int64_t angle = position * a.half + unit * kPack;
      widen(load<Whole>(a.cos + angle, a.half - unit * kPack), cos);
      widen(load<Whole>(a.sin + angle, a.half - unit * kPack), sin);
      widen(raw[0], x[0]);
      widen(raw[1], x[1]);
      auto turn = [&](float& first, float& second, int j) {
        const float sine = sin[j] * a.direction, old = first;
        first = old * cos[j] - second * sine;
        second = second * cos[j] + old * sine;
      };
      if (a.interleaved) {
        UNROLL for (int j = 0; j < kPack; ++j) {
          turn(x[j / 4][j % 4 * 2], x[j / 4][j % 4 * 2 + 1], j);
        }
      } else {
        UNROLL for (int j = 0; j < kPack; ++j) turn(x[0][j], x[1][j], j);
      }
      raw[0] = narrow<T>(x[0]), raw[1] = narrow<T>(x[1]);
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      if (left[i] > 0) store<Whole>(to + at[i], left[i], raw[i]);
    }
  }
}

static int run(Rope a, int64_t dtype, int64_t positions, cudaStream_t stream) {
  a.slots = a.queries_per_group + (a.k.data ? 2 : 0);
  a.units = ceil_div(a.half, kPack) + ceil_div(a.width - 2 * a.half, 2 * kPack);
  auto fits = [](const Heads& h) {
    return aligned(h.data) && (h.position_stride | h.sample_stride | h.head_stride) % kPack == 0;
  };
  const bool whole = (a.width | a.half) % kPack == 0 && aligned(a.packed, a.cos, a.sin) &&
                     fits(a.q) && fits(a.k) && fits(a.v);
  const int64_t items = a.groups * a.slots * a.units, rounds = ceil_div(items, 512);
  const dim3 block(ceil_div(items, 32 * rounds) * 32);
  return dispatch(dtype, whole, [&](auto* type, auto whole) {
    return launch(rope_kernel<ELEMENT(type), decltype(whole)::value>, dim3(positions * a.samples),
                  block, stream, a);
  });
}

// q, k and v are contiguous.
extern "C" int rope_split(void* packed, const float* cos, const float* sin, void* q, void* k,
                          void* v, int64_t dtype, int64_t positions, int64_t samples,
                          int64_t groups, int64_t queries_per_group, int64_t width, int64_t half,
                          int64_t interleaved, cudaStream_t stream) {
  auto dense = [&](void* data, int64_t heads) {
    return Heads{data, samples * heads * width, heads * width, width};
  };
  return run({packed, dense(q, groups * queries_per_group), dense(k, groups), dense(v, groups), cos,
              sin, unsigned(samples), unsigned(groups), unsigned(queries_per_group), 0, 0,
              int(width), int(half), interleaved != 0, false, 1.f},
             dtype, positions, stream);
}

extern "C" int rope_pack(void* q, void* k, void* v, const float* cos, const float* sin,
                         void* packed, int64_t dtype, int64_t positions, int64_t samples,
                         int64_t groups, int64_t queries_per_group, int64_t width, int64_t half,
                         int64_t interleaved, int64_t direction, int64_t q0, int64_t q1, int64_t q2,
                         int64_t k0, int64_t k1, int64_t k2, int64_t v0, int64_t v1, int64_t v2,
                         cudaStream_t stream) {
  return run({packed, {q, q0, q1, q2}, {k, k0, k1, k2}, {v, v0, v1, v2}, cos, sin,
              unsigned(samples), unsigned(groups), unsigned(queries_per_group), 0, 0, int(width),
              int(half), interleaved != 0, true, float(direction)},
             dtype, positions, stream);
}
