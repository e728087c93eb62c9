// Intel's AMX: eight tile registers, and an instruction that multiplies two into a third.
//
// A row of the sums depends on that row of A alone, so a row's result is the same in any batch.
#pragma once

#include "dot.h"

#if HAS_AMX
namespace rollserve::amx {

constexpr int kMaxRows = 16, kRowBytes = 64;

// The registers' roles. Tiles 0 to 3 hold sums, [rows, 16].
constexpr int kA0 = 4, kA1 = 5;  // [rows, words]
constexpr int kB0 = 6, kB1 = 7;  // [words, 16]

// As LDTILECFG reads it.
struct alignas(64) Shapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// GCC's intrinsics take only literal tile numbers, and do not say that they touch memory.
#if ON_X86
ALWAYS_INLINE void load_shapes(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }

template <int Tile>
ALWAYS_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
ALWAYS_INLINE void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

// For data that is not needed again soon, and should not displace the rest from L1.
template <int Tile>
ALWAYS_INLINE void load_once(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
ALWAYS_INLINE void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int A, int B>
ALWAYS_INLINE void add_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

// A's bytes are signed, and B's are not.
template <int Sums, int A, int B>
ALWAYS_INLINE void add_int8() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}
#else
using namespace software_amx;
#endif

// Shapes this thread's tiles. Every job does so, as torch's own kernels may have since.
inline void configure(int rows, int words) {
  Shapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.rows[tile] = tile < kB0 ? rows : words;
    shapes.row_bytes[tile] = tile == kA0 || tile == kA1 ? 4 * words : kRowBytes;
  }
  load_shapes(shapes);
}

// Calls f(0), ... f(Count - 1), each as a compile-time constant, which a tile's number must be.
template <int Count, class F>
ALWAYS_INLINE void for_tiles(F f) {
  if constexpr (Count > 1) for_tiles<Count - 1>(f);
  f(std::integral_constant<int, Count - 1>{});
}

}  // namespace rollserve::amx
#endif
