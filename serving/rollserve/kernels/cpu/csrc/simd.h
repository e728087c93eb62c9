// The vector layer: all that differs between instruction sets, and the one register tile.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace rollserve {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

template <class T = Vec>
ALWAYS_INLINE T load(const void* from) {
  T v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

ALWAYS_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// The first `count` lanes, for the ragged end of a row. Other lanes load as zero.
ALWAYS_INLINE Vec load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Vec v{};
  if (count > 0) std::memcpy(&v, from, count * sizeof(float));
  return v;
}

ALWAYS_INLINE void store_first(float* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  if (count > 0) std::memcpy(to, &v, count * sizeof(float));
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

ALWAYS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b, if either is NaN

ALWAYS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }  // into L2

ALWAYS_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Keeps a value in a register at this point. Free to reorder integer sums, compilers spill them.
template <class T>
ALWAYS_INLINE void pin(T& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

// sum[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1]
ALWAYS_INLINE Ints dot_pairs(Shorts a, Shorts b, Ints sum) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
  return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return sum + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  for (int i = 0; i < kLanes; ++i) sum[i] += a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sum;
#endif
}

ALWAYS_INLINE Vec load_fp16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  // Move the fields to their fp32 places. The product mends the exponent's bias, subnormals too.
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  const Bits half = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits magnitude = (Bits)((Vec)((half & 0x7fff) << 13) * 0x1p112f);
  const Bits not_finite = (Bits)((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Vec)(magnitude | not_finite | (half & 0x8000) << 16);
#endif
}

ALWAYS_INLINE float sum_lanes(Vec v) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

ALWAYS_INLINE float max_lane(Vec v) {
  float top = v[0];
  for (int i = 1; i < kLanes; ++i) top = v[i] > top ? v[i] : top;
  return top;
}

// sums[r][v] += a[r][k] * b[k][v] for k = 0, 1, ... depth - 1, where load_b(k, b) fetches row k.
//
// Every floating-point product of matrices goes through here. A lane owns one output and adds its
// terms in the order of k, so the tile's shape, which does depend on the batch, cannot change a
// result.
template <int Rows, int Vecs, class LoadB>
ALWAYS_INLINE void tile(Vec (&sums)[Rows][Vecs], const float* a, int64_t a_stride, int64_t depth,
                        LoadB load_b) {
  for (int64_t k = 0; k < depth; ++k) {
    Vec b[Vecs];
    load_b(k, b);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec scalar = splat(a[r * a_stride + k]);
      UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = fma(scalar, b[v], sums[r][v]);
    }
  }
}

// The most sums that a tile can have, if they and its operands are all to stay in registers.
constexpr int kTileSums = kRegisters == 32 ? 24 : 10;

// Calls f with n, which is in [1, Max], as a compile-time constant.
template <int Max, class F>
ALWAYS_INLINE void with_constant(int64_t n, F&& f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// `total` things in the fewest runs of up to `most`, which are as equal as can be.
struct Split {
  Split(int64_t total, int64_t most) : total(total), count(ceil_div(total, most)) {}
  int64_t start(int64_t run) const { return total * run / count; }
  int64_t size(int64_t run) const { return start(run + 1) - start(run); }
  int64_t total, count;
};

}  // namespace rollserve
