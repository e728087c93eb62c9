// Reads a quantised panel: its scales as floats, and its codes as a product's instruction takes
// them.
#pragma once

#include <vector>

#include "panels.h"

namespace rollserve {

constexpr int kPieceVectors = 2 * kPiece / 4;  // of bytes: two for each quad of depths
constexpr int kMaxChunkGroups = kChunk / kPiece;

// One group's scales and offsets, for the two vectors of a panel.
struct GroupFactors {
  Vec scales[2], offsets[2];
};

// Gives the bf16 of each byte's FP8 E4M3: of a word's bytes 0 and 2, and of its bytes 1 and 3.
ALWAYS_INLINE void fp8_to_bf16(Bits codes, Bits& even, Bits& odd) {
  // The eight subnormal numbers are normal in bf16, so their bytes are looked up.
  static constexpr uint8_t kHigh[16] = {0x00, 0x3b, 0x3b, 0x3b, 0x3c, 0x3c, 0x3c, 0x3c};
  static constexpr uint8_t kLow[16] = {0x00, 0x00, 0x80, 0xc0, 0x00, 0x20, 0x40, 0x60};
  const Bits mantissa = codes & 0x07070707;
  const auto is_subnormal = (ByteVec)(codes & 0x78787878) == 0;
  const auto choose = [&](const uint8_t* table, Bits normal) {
    return (Bits)(is_subnormal ? (ByteVec)look_up_bytes(table, mantissa) : (ByteVec)normal);
  };
  const Bits high = choose(kHigh, (codes >> 4 & 0x07070707) + 0x3c3c3c3c);
  const Bits low = choose(kLow, codes << 4 & 0xf0f0f0f0);
  const Bits signed_high = high | (codes & 0x80808080);
  even = (low & 0x00ff00ff) | (signed_high << 8 & 0xff00ff00);
  odd = (low >> 8 & 0x00ff00ff) | (signed_high & 0xff00ff00);
}

// Returns one vector of a factor's values, which are of this type.
template <FactorType Type>
ALWAYS_INLINE Vec load_factor(const char* values, int64_t vector) {
  const char* from = values + vector * kLanes * size_of(Type);
  if constexpr (Type == FactorType::kFp32) return load(from);
  if constexpr (Type == FactorType::kFp16) return load_fp16(from);
  if constexpr (Type == FactorType::kBf16) return (Vec)((Bits)load_widened<uint16_t>(from) << 16);
  if constexpr (Type == FactorType::kInt8) {
    return __builtin_convertvector(load_widened<int8_t>(from), Vec);
  }
  const Bits bytes = (Bits)load_widened<uint8_t>(from);
  if constexpr (Type == FactorType::kPowerOfTwo) {
    return (Vec)(bytes < 2 ? (bytes + 1) << 21 : (bytes - 1) << 23);  // the first two are subnormal
  }
  Bits even, odd;
  fp8_to_bf16(bytes, even, odd);
  return (Vec)(even << 16);
}

// Calls f with a factor's type as a compile-time constant.
template <class F>
ALWAYS_INLINE void with_type(const Factor& factor, F f) {
  with_constant<int(FactorType::kPowerOfTwo)>(int(factor.type), [&](auto number) {
    f(std::integral_constant<FactorType, FactorType(decltype(number)::value)>{});
  });
}

// Computes a chunk's scales, or its offsets, as the product of one or two factors.
ALWAYS_INLINE void multiply_factors(const Factor (&factors)[2], const char* chunk, int64_t groups,
                                    GroupFactors* out, Vec (GroupFactors::*which)[2]) {
  const Factor inner = factors[0], outer = factors[1];
  Vec common[2] = {splat(1), splat(1)};
  if (outer.type != FactorType::kNone) {
    with_type(outer, [&](auto type) {
      UNROLL for (int v = 0; v < 2; ++v) common[v] = load_factor<type>(chunk + outer.start, v);
    });
  }
  with_type(inner, [&](auto type) {
    for (int64_t g = 0; g < groups; ++g) {
      UNROLL for (int v = 0; v < 2; ++v) {
        const Vec own = load_factor<type>(chunk + inner.start, 2 * (g >> inner.shift) + v);
        (out[g].*which)[v] = own * common[v];
      }
    }
  });
}

NO_INLINE inline void expand_factors(const Quantization& q, const char* chunk, int64_t groups,
                                     GroupFactors* out) {
  multiply_factors(q.scales, chunk, groups, out, &GroupFactors::scales);
  if (q.has_offsets()) multiply_factors(q.offsets, chunk, groups, out, &GroupFactors::offsets);
}

// Returns one of a piece's kPieceVectors, with a byte for each code.
template <int CodeBits>
ALWAYS_INLINE Bits unpack(const char* piece, int index) {
  Bits codes{};
  int done = 0;  // bits of a code, and so vectors of the piece
  UNROLL for (int width = 8; width > 0; width /= 2) {
    if (!(CodeBits & width)) continue;
    const int per_byte = 8 / width, from = index % per_byte * width;
    const Bits plane = load<Bits>(piece + (done + index / per_byte) * sizeof(Bits));
    const Bits moved = from > done ? plane >> (from - done) : plane << (done - from);
    codes |= moved & ((1u << width) - 1) * 0x01010101 << done;
    done += width;
  }
  return codes;
}

// Keeps the memory busy while codes are expanded, which is when they are read.
ALWAYS_INLINE void prefetch_after(const char* piece, int bits) {
  for (size_t at = 0; at < bits * sizeof(Bits); at += kCacheLine)
    prefetch(piece + kPrefetchAhead + at);
}

// Writes the levels of integer codes, a byte each, as 8-bit codes are stored.
NO_INLINE inline void expand_to_bytes(const Quantization& q, const char* from, int64_t pieces,
                                      Bits* to) {
  const auto each = [&](auto bits, auto level) {
    for (; pieces > 0; --pieces, from += bits * sizeof(Bits)) {
      prefetch_after(from, bits);
      UNROLL for (int i = 0; i < kPieceVectors; ++i)* to++ = level(unpack<bits>(from, i));
    }
  };
  if (q.codes == Codes::kIntegerTable) {
    uint8_t table[16];
    std::memcpy(table, q.integer_table, sizeof table);
    return each(std::integral_constant<int, 4>{},
                [&](Bits codes) { return look_up_bytes(table, codes); });
  }
  with_constant<8>(q.bits, [&](auto bits) { each(bits, [](Bits codes) { return codes; }); });
}

// Writes FP8 codes in bf16. A quad of depths becomes two steps: 0 and 2, and then 1 and 3.
NO_INLINE inline void expand_to_bf16(const char* from, int64_t pieces, Bits* to) {
  for (int64_t quads = pieces * kPiece / 4; quads > 0; --quads, to += 4) {
    prefetch_after(from, 2);
    UNROLL for (int v = 0; v < 2; ++v, from += sizeof(Bits)) {
      fp8_to_bf16(load<Bits>(from), to[v], to[2 + v]);
    }
  }
}

// Writes the values of FP8 codes, or of a table of floats, as [depths, 2, kLanes].
NO_INLINE inline void expand_to_floats(const Quantization& q, const char* from, int64_t pieces,
                                       Bits* to) {
  for (; pieces > 0; --pieces, from += q.bits * sizeof(Bits), to += 2 * kPiece) {
    prefetch_after(from, q.bits);
    UNROLL for (int i = 0; i < kPieceVectors; ++i) {
      Bits* quad = to + i / 2 * 8 + i % 2;
      if (q.codes == Codes::kFp8) {
        Bits even, odd;
        fp8_to_bf16(unpack<8>(from, i), even, odd);
        quad[0] = even << 16, quad[2] = odd << 16;
        quad[4] = even & 0xffff0000, quad[6] = odd & 0xffff0000;
      } else {
        const Bits codes = unpack<4>(from, i);
        UNROLL for (int k = 0; k < 4; ++k) {
          quad[2 * k] = (Bits)look_up_floats(q.float_table, codes >> 8 * k);
        }
      }
    }
  }
}

// Multiplies kRotation values by Sylvester's Hadamard matrix, whose entries are 1 and -1.
template <int Gap = 1>
ALWAYS_INLINE void hadamard(Vec* x) {
  UNROLL for (int i = 0; i < kRotation / kLanes; ++i) {
    if constexpr (Gap < kLanes) {
      const Vec signs = (lane_numbers() & Gap) != 0 ? splat(-1) : splat(1);
      x[i] = fma(x[i], signs, swap_lanes<Gap>(x[i]));
    } else if ((i & Gap / kLanes) == 0) {
      const Vec u = x[i], v = x[i + Gap / kLanes];
      x[i] = u + v;
      x[i + Gap / kLanes] = u - v;
    }
  }
  if constexpr (2 * Gap < kRotation) hadamard<2 * Gap>(x);
}

// What turns the integer sums of one row of activations and one group into floats.
struct GroupScale {
  float scale;
  int32_t correction;  // for the level that stands for zero: -zero * the sum of the row's levels
  float sum;           // of the row's rounded values, which the weights' offset multiplies
};

// A product's activations, in slabs of kRotation columns.
struct Activations {
  RoundedRows rows;
  int64_t groups;
  GroupScale* all_scales;        // [tiles, groups, rows of a tile], if they are integers
  std::vector<int64_t> massive;  // the rows that 8 bits cannot hold

  int64_t group_stride() const { return rows.tiles.length; }
  GroupScale* scales(int64_t row) const {
    const int64_t in_tile = row % rows.tiles.length;
    return all_scales + (row - in_tile) * groups + in_tile;
  }
};

// Rounds them to a Level: int8_t, int16_t, float, or uint16_t for bf16. In the two types of 16
// bits, a quad's columns are in the order 0, 2, 1, 3.
template <class Level>
Activations round_activations(const LinearArgs& args, int64_t tile_rows);

// With 8-bit activations, in tiles of up to 16 rows.
void multiply_quantized_on_amx(const LinearArgs& args, const Activations& x);

}  // namespace rollserve
