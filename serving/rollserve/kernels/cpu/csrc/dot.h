// The dot-product instructions, and the one register tile that multiplies matrices with them.
//
// Each kind has `add(sums, a, b)`, which adds to every lane the dot product of a's word and b's.
#pragma once

#include "simd.h"

#if defined(SOFTWARE_MODEL)
#include SOFTWARE_MODEL
#else
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define HAS_BF16_DOT 1
#endif
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define HAS_BYTE_DOT 1
#endif
#if defined(__AMX_BF16__)
#define HAS_AMX 1
#endif
#endif

namespace rollserve {

// Keeps a value in a register at this point. Free to reorder integer sums, compilers spill them.
ALWAYS_INLINE Ints pinned(Ints value) {
#if ON_X86
  asm volatile("" : "+v"(value));
#elif ON_ARM
  asm volatile("" : "+w"(value));
#endif
  return value;
}

struct DotDefaults {
  // Whether it has `add_2x2`, one of Arm's matrix instructions. With two words of two rows in a,
  // and of two columns in b, that gives their four sums exactly as two calls of `add` would.
  static constexpr bool kHas2x2 = false;
};

struct Fp32Dot : DotDefaults {
  using Sums = Vec;
  static constexpr int kPerWord = 1;
  static ALWAYS_INLINE Vec add(Vec sums, Bits a, Bits b) { return fma((Vec)a, (Vec)b, sums); }
};

// Pairs of 16-bit integers.
struct ShortDot : DotDefaults {
  using Sums = Ints;
  static ALWAYS_INLINE Ints products(Shorts a, Shorts b) {
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif ON_X86
    return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif ON_ARM
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
    Ints sums;
    for (int i = 0; i < kLanes; ++i) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    return sums;
#endif
  }
  static ALWAYS_INLINE Ints add(Ints sums, Bits a, Bits b) {
#if defined(__AVX512VNNI__)
    return pinned((Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b));
#else
    return pinned(sums + products((Shorts)a, (Shorts)b));
#endif
  }
};

// Bf16Dot has pairs of bf16, and `round` gives the nearest bf16 to two vectors' values, in order.
#if defined(__AVX512BF16__)
struct Bf16Dot : DotDefaults {
  using Sums = Vec;
  static constexpr int kPerWord = 2;
  static ALWAYS_INLINE Bits round(Vec first, Vec second) {
    return (Bits)_mm512_cvtne2ps_pbh(second, first);
  }
  static ALWAYS_INLINE Vec add(Vec sums, Bits a, Bits b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
  }
};
#elif ON_ARM && HAS_BF16_DOT
struct Bf16Dot {
  using Sums = Vec;
  static constexpr int kPerWord = 2;
  static constexpr bool kHas2x2 = true;
  static ALWAYS_INLINE Bits round(Vec first, Vec second) {
    return vreinterpretq_u32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
  }
  static ALWAYS_INLINE Vec add(Vec sums, Bits a, Bits b) {
    return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
  }
  static ALWAYS_INLINE Vec add_2x2(Vec sums, Bits a, Bits b) {
    return vbfmmlaq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
  }
};
#endif

// ByteDot has quads of bytes. Those of a are signed, and those of b are on Arm alone.
#if defined(__AVX512VNNI__)
struct ByteDot : DotDefaults {
  using Sums = Ints;
  static ALWAYS_INLINE Ints add(Ints sums, Bits a, Bits b) {
    // Around the intrinsic, GCC copies the sums from register to register.
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
  }
};
#elif ON_ARM && HAS_BYTE_DOT
struct ByteDot : DotDefaults {
  using Sums = Ints;
  static ALWAYS_INLINE Ints add(Ints sums, Bits a, Bits b) {
    return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b);
  }
#if defined(__ARM_FEATURE_MATMUL_INT8)
  static constexpr bool kHas2x2 = true;
  static ALWAYS_INLINE Ints add_2x2(Ints sums, Bits a, Bits b) {
    return vmmlaq_s32(sums, (int8x16_t)a, (int8x16_t)b);
  }
#endif
};
#elif defined(__AVX2__)
#define HAS_NIBBLE_DOT 1
// Without VNNI, a lane holds two 16-bit sums. They cannot overflow in eight steps with b under 16.
struct NibbleDot : DotDefaults {
  using Sums = Ints;
  static ALWAYS_INLINE Ints add(Ints sums, Bits a, Bits b) {
#if defined(__AVX512F__)
    return pinned((Ints)((Shorts)sums + (Shorts)_mm512_maddubs_epi16((__m512i)b, (__m512i)a)));
#else
    return pinned((Ints)((Shorts)sums + (Shorts)_mm256_maddubs_epi16((__m256i)b, (__m256i)a)));
#endif
  }
};
#endif

// The most sums that a tile can have, if they and its operands are all to stay in registers.
constexpr int kTileSums = kRegisters == 32 ? 24 : 10;

#if ON_ARM
// Exchanges two rows of four sums for two squares of 2 x 2, or back.
template <class Sums>
ALWAYS_INLINE void exchange_halves(Sums& upper, Sums& lower) {
  const uint64x2_t u = (uint64x2_t)upper, l = (uint64x2_t)lower;
  upper = (Sums)vzip1q_u64(u, l);
  lower = (Sums)vzip2q_u64(u, l);
}

// As `tile`, for an even number of steps, two rows and two steps at a time.
template <class Dot, int Rows, int Vecs, class LoadB>
ALWAYS_INLINE void tile_2x2(typename Dot::Sums (&sums)[Rows][Vecs], const Word* a, int64_t a_stride,
                            int64_t steps, LoadB load_b) {
  const auto exchange_all = [&]() __attribute__((always_inline)) {
    UNROLL for (int r = 0; r + 1 < Rows; r += 2) {
      UNROLL for (int v = 0; v < Vecs; ++v) exchange_halves(sums[r][v], sums[r + 1][v]);
    }
  };
  exchange_all();
  for (int64_t k = 0; k < steps; k += 2) {
    Bits first[Vecs], second[Vecs];
    load_b(k, first);
    load_b(k + 1, second);
    UNROLL for (int r = 0; r + 1 < Rows; r += 2) {
      const Word* words = a + r * a_stride + k;
      const Bits rows = vcombine_u32(load<uint32x2_t>(words), load<uint32x2_t>(words + a_stride));
      UNROLL for (int v = 0; v < Vecs; ++v) {
        sums[r][v] = Dot::add_2x2(sums[r][v], rows, vzip1q_u32(first[v], second[v]));
        sums[r + 1][v] = Dot::add_2x2(sums[r + 1][v], rows, vzip2q_u32(first[v], second[v]));
      }
    }
    UNROLL for (int v = 0; Rows % 2 && v < Vecs; ++v) {
      const Word* words = a + (Rows - 1) * a_stride + k;
      sums[Rows - 1][v] = Dot::add(sums[Rows - 1][v], words[0] + Bits{}, first[v]);
      sums[Rows - 1][v] = Dot::add(sums[Rows - 1][v], words[1] + Bits{}, second[v]);
    }
  }
  exchange_all();
}
#endif

template <class Dot, int Rows, int Vecs, class LoadB>
ALWAYS_INLINE void tile_step(typename Dot::Sums (&sums)[Rows][Vecs], const Word* a,
                             int64_t a_stride, int64_t k, LoadB load_b) {
  Bits b[Vecs];
  load_b(k, b);
  UNROLL for (int r = 0; r < Rows; ++r) {
    const Bits word = a[r * a_stride + k] + Bits{};
    UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = Dot::add(sums[r][v], word, b[v]);
  }
}

// sums[r][v] += a[r][k] . b[k][v] for k = 0, 1, ... steps - 1, where load_b(k, b) fetches row k.
//
// Every product of matrices goes through here, or through AMX. A lane owns one output and adds its
// terms in the order of k, so the tile's shape, which does depend on the batch, cannot change a
// result.
template <class Dot, int Rows, int Vecs, class LoadB>
ALWAYS_INLINE void tile(typename Dot::Sums (&sums)[Rows][Vecs], const Word* a, int64_t a_stride,
                        int64_t steps, LoadB load_b) {
  int64_t k = 0;
#if ON_ARM
  if constexpr (Dot::kHas2x2 && Rows > 1) {
    k = steps / 2 * 2;
    tile_2x2<Dot>(sums, a, a_stride, k, load_b);
  }
#endif
  NO_UNROLL for (; k < steps; ++k) tile_step<Dot>(sums, a, a_stride, k, load_b);
}

// The same for a few steps, unrolled. More would outgrow the cache of decoded instructions.
template <class Dot, int Steps, int Rows, int Vecs, class LoadB>
ALWAYS_INLINE void tile(typename Dot::Sums (&sums)[Rows][Vecs], const Word* a, int64_t a_stride,
                        LoadB load_b) {
  if constexpr (Dot::kHas2x2 && Rows > 1) return tile<Dot>(sums, a, a_stride, Steps, load_b);
  UNROLL for (int k = 0; k < Steps; ++k) tile_step<Dot>(sums, a, a_stride, k, load_b);
}

}  // namespace rollserve
