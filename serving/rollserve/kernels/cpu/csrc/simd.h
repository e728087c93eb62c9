// The vector layer: vectors of this instruction set's width, and plain arithmetic on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// With SOFTWARE_MODEL, a test's header stands in for instructions that its machine may lack.
#if defined(__x86_64__) && !defined(SOFTWARE_MODEL)
#define ON_X86 1
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(SOFTWARE_MODEL)
#define ON_ARM 1
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace rollserve {

#if defined(__AVX512F__) || defined(SOFTWARE_MODEL)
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
typedef uint8_t ByteVec __attribute__((vector_size(4 * kLanes)));

// 32 bits of a product's operand: one fp32, two bf16 or 16-bit integers, or four bytes.
typedef uint32_t Word __attribute__((may_alias));

constexpr int kCacheLine = 64;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

template <class T = Vec>
ALWAYS_INLINE T load(const void* from) {
  T v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
ALWAYS_INLINE void store(void* to, T v) {
  std::memcpy(to, &v, sizeof v);
}

// The first `count` lanes, for the ragged end of a row. Other lanes load as zero.
ALWAYS_INLINE Vec load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)  // a call of memcpy would make the loop around it spill its vectors
  return _mm512_maskz_loadu_ps((1 << std::max<int64_t>(count, 0)) - 1, from);
#else
  Vec v{};
  if (count > 0) std::memcpy(&v, from, count * sizeof(float));
  return v;
#endif
}

ALWAYS_INLINE void store_first(float* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1 << std::max<int64_t>(count, 0)) - 1, v);
#else
  if (count > 0) std::memcpy(to, &v, count * sizeof(float));
#endif
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

ALWAYS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b, if either is NaN

ALWAYS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }  // into L2

ALWAYS_INLINE void prefetch_to_l1(const void* address) { __builtin_prefetch(address, 0, 3); }

// For data that is read once, and so should not displace what else the caches hold.
ALWAYS_INLINE void prefetch_non_temporal(const void* address) { __builtin_prefetch(address, 0, 0); }

ALWAYS_INLINE void prefetch_to_write(const void* address) { __builtin_prefetch(address, 1, 3); }

// Prefetches each cache line of an array, in one of those ways.
template <void (*Prefetch)(const void*), class T>
ALWAYS_INLINE void prefetch_array(const T* first, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T)) Prefetch(first + i);
}

ALWAYS_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif ON_ARM
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

ALWAYS_INLINE Vec load_fp16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif ON_ARM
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

// Loads kLanes integers of 8 or 16 bits. On x86, GCC would widen them one by one.
template <class T>
ALWAYS_INLINE Ints load_widened(const void* from) {
#if defined(__AVX512F__)
  if (sizeof(T) == 2) return (Ints)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
  if (std::is_signed_v<T>) return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  if (sizeof(T) == 2) return (Ints)_mm256_cvtepu16_epi32(load<__m128i>(from));
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return (Ints)(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  return __builtin_convertvector(load<Narrow>(from), Ints);
#endif
}

// Stores each lane's low 8 or 16 bits. With AVX-512, GCC would narrow them one by one.
template <class T>
ALWAYS_INLINE void store_narrowed(void* to, Ints values) {
#if defined(__AVX512F__)
  if (sizeof(T) == 1) return store(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values));
  store(to, _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)values));
#else
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  store(to, __builtin_convertvector(values, Narrow));
#endif
}

// Replaces each byte, which is under 16, with that entry of a table.
ALWAYS_INLINE Bits look_up_bytes(const uint8_t* table, Bits indices) {
#if defined(__AVX512F__)
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return (Bits)_mm512_shuffle_epi8(entries, (__m512i)indices);
#elif defined(__AVX2__)
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Bits)_mm256_shuffle_epi8(entries, (__m256i)indices);
#elif ON_ARM
  return (Bits)vqtbl1q_u8(load<uint8x16_t>(table), (uint8x16_t)indices);
#else
  ByteVec bytes = (ByteVec)indices;
  NO_UNROLL for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return (Bits)bytes;
#endif
}

// Returns the entries of a table of 16 that each lane's lowest four bits name.
ALWAYS_INLINE Vec look_up_floats(const float* table, Bits indices) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)indices, load(table));
#elif defined(__AVX2__)
  const Vec low = _mm256_permutevar8x32_ps(load(table), (__m256i)indices);
  const Vec high = _mm256_permutevar8x32_ps(load(table + 8), (__m256i)indices);
  return _mm256_blendv_ps(low, high, (Vec)(indices << 28));
#else
  Vec values;
  for (int i = 0; i < kLanes; ++i) values[i] = table[indices[i] & 15];
  return values;
#endif
}

ALWAYS_INLINE float sum_lanes(Vec v) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

// Lane i of the result is lane from(i) of v. With a constant `from`, that is one instruction.
template <class V, class From, int... I>
ALWAYS_INLINE V permute(V v, From from, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return V{v[from(I)]...};
#else
  return __builtin_shuffle(v, Ints{from(I)...});
#endif
}

template <class V, class From>
ALWAYS_INLINE V permute(V v, From from) {
  return permute(v, from, std::make_integer_sequence<int, kLanes>{});
}

// Each lane changes places with the one `Gap` away.
template <int Gap, class V>
ALWAYS_INLINE V swap_lanes(V v) {
  return permute(v, [](int i) { return i ^ Gap; });
}

// Combines all lanes with f, in a tree.
template <int Gap = kLanes / 2, class V, class F>
ALWAYS_INLINE auto reduce(V v, F f) {
  if constexpr (Gap == 0) {
    return +v[0];
  } else {
    return reduce<Gap / 2>(f(v, swap_lanes<Gap>(v)), f);
  }
}

ALWAYS_INLINE float max_lane(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return max(a, b); });
}

// Calls f with n, which is in [1, Max], as a compile-time constant.
template <int Max, class F>
ALWAYS_INLINE void with_constant(int64_t n, F&& f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// `total` things in the fewest runs of up to `most`. All but the last are `length` long.
struct Split {
  Split(int64_t total, int64_t most)
      : total(total), count(ceil_div(total, most)), length(count ? ceil_div(total, count) : 1) {}
  int64_t start(int64_t run) const { return run * length; }
  int64_t size(int64_t run) const { return std::min(length, total - start(run)); }
  int64_t total, count, length;
};

}  // namespace rollserve
