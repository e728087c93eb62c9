// AVX-512's BF16 and VNNI instructions and AMX, in plain C++, after Intel's manual.
//
// Built on this, the kernels have 16 lanes on any CPU, and the baseline has none of these.
#pragma once

#include <cmath>
#include <cstdlib>

#if defined(MODEL_amx)
#define HAS_AMX 1
#endif
#if defined(MODEL_amx) || defined(MODEL_avx512_bf16)
#define HAS_BF16_DOT 1
#define HAS_BYTE_DOT 1

namespace rollserve {

inline float bf16_at(const void* words, int index) {
  const uint32_t bits = uint32_t(load<uint16_t>(static_cast<const char*>(words) + 2 * index)) << 16;
  const float value = load<float>(&bits);
  return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value;
}

struct Bf16Dot {
  using Sums = Vec;
  static constexpr int kPerWord = 2;
  static constexpr bool kHas2x2 = false;

  // VCVTNE2PS2BF16
  static NO_INLINE Bits round(Vec first, Vec second) {
    uint16_t halves[2 * kLanes];
    for (int i = 0; i < 2 * kLanes; ++i) {
      const float value = i < kLanes ? first[i] : second[i - kLanes];
      const uint32_t bits = load<uint32_t>(&value);
      halves[i] = (std::isnan(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return load<Bits>(halves);
  }

  // VDPBF16PS, which adds a word's second product first.
  static NO_INLINE Vec add(Vec sums, Bits a, Bits b) {
    sums += (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
    return sums + (Vec)(a << 16) * (Vec)(b << 16);
  }
};

struct ByteDot {
  using Sums = Ints;
  static constexpr bool kHas2x2 = false;

  // VPDPBUSD
  static NO_INLINE Ints add(Ints sums, Bits a, Bits b) {
    for (int shift = 0; shift < 32; shift += 8) {
      sums += ((Ints)(a << (24 - shift)) >> 24) * (Ints)(b >> shift & 0xff);
    }
    return sums;
  }
};

// Where the hardware would fault, this aborts.
namespace software_amx {

struct Tile {
  int rows = 0, row_bytes = 0;
  char bytes[16][64];
};
inline thread_local Tile tiles[8];

inline void require(bool holds) {
  if (!holds) std::abort();
}

template <class Shapes>
void load_shapes(const Shapes& shapes) {
  require(shapes.palette == 1);
  for (int t = 0; t < 8; ++t) {
    tiles[t] = {shapes.rows[t], shapes.row_bytes[t], {}};
    require(tiles[t].rows > 0 && tiles[t].rows <= 16);
    require(tiles[t].row_bytes > 0 && tiles[t].row_bytes <= 64 && tiles[t].row_bytes % 4 == 0);
  }
}

template <int T>
void zero() {
  require(tiles[T].rows > 0);
  std::memset(tiles[T].bytes, 0, sizeof tiles[T].bytes);
}

template <int T>
void load(const void* from, int64_t stride) {
  zero<T>();
  for (int r = 0; r < tiles[T].rows; ++r) {
    std::memcpy(tiles[T].bytes[r], static_cast<const char*>(from) + r * stride, tiles[T].row_bytes);
  }
}

template <int T>
void load_once(const void* from, int64_t stride) {
  load<T>(from, stride);
}

template <int T>
void store(void* to, int64_t stride) {
  for (int r = 0; r < tiles[T].rows; ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, tiles[T].bytes[r], tiles[T].row_bytes);
  }
}

// sums[m][n] += the dot product of a[m][k] and b[k][n], which are words, over k.
template <class Sum, class DotOfWords>
NO_INLINE void multiply(Tile& sums, const Tile& a, const Tile& b, DotOfWords dot) {
  require(sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.row_bytes; n += 4) {
      Sum sum = 0;
      for (int k = 0; k < b.rows; ++k) sum += dot(a.bytes[m] + 4 * k, b.bytes[k] + n);
      rollserve::store(sums.bytes[m] + n, rollserve::load<Sum>(sums.bytes[m] + n) + sum);
    }
  }
}

template <int Sums, int A, int B>
void add_bf16() {
  multiply<float>(tiles[Sums], tiles[A], tiles[B], [](const char* a, const char* b) {
    return bf16_at(a, 0) * bf16_at(b, 0) + bf16_at(a, 1) * bf16_at(b, 1);
  });
}

template <int Sums, int A, int B>
void add_int8() {
  multiply<int32_t>(tiles[Sums], tiles[A], tiles[B], [](const char* a, const char* b) {
    int32_t sum = 0;
    for (int i = 0; i < 4; ++i) sum += int8_t(a[i]) * uint8_t(b[i]);
    return sum;
  });
}

}  // namespace software_amx
}  // namespace rollserve
#endif
