// How quantised weights lie in a panel. `QuantizedMatrix`, in Python, says what they mean.
//
// A panel is a run of chunks, of 256 columns or else of one group. A chunk has a header with the
// factors of its scales and offsets, each [values, 2, kLanes], and then its codes in pieces of 16
// columns. The last chunk may have fewer groups, but its header is whole.
//
// With 8 bits a piece is [4, 2, kLanes, 4]: eight vectors, whose lanes have a quad of neighbouring
// columns. Narrower codes are cut into planes of 4, 2 and 1 bits, lowest first. A plane of w bits
// takes w vectors, and each byte of it has the codes of 8 / w successive vectors, lowest first.
#pragma once

#include "simd.h"

namespace rollserve {

// As in quantized_packing.py.
constexpr int kPiece = 16, kChunk = 256;
constexpr int kRotation = 64;  // columns that are rotated together

// A level's byte is signed where the dot product of bytes wants that, and else has 128 added.
#if ON_ARM
constexpr bool kSignedLevels = true;
#else
constexpr bool kSignedLevels = false;
#endif

// Numbered as in quantized_packing.py. A kPowerOfTwo byte e stands for 2 ^ (e - 128).
enum class Codes { kIntegers, kIntegerTable, kFloatTable, kFp8 };
enum class FactorType { kNone, kFp32, kFp16, kBf16, kInt8, kFp8, kPowerOfTwo };

constexpr int size_of(FactorType type) {
  return type == FactorType::kFp32 ? 4 : type <= FactorType::kBf16 ? 2 : 1;
}

struct Factor {
  FactorType type;
  int32_t shift;  // 2 ^ shift groups share a value
  int32_t start;  // in the header, in bytes
};

struct Quantization {
  Codes codes;
  int32_t bits;
  int32_t zero;                  // the integer level that stands for 0
  int64_t group, groups;         // columns whose products are summed before they are scaled
  Factor scales[2], offsets[2];  // a second factor has one value for the whole chunk
  int64_t header_bytes;
  bool is_rotated;
  const int32_t* inputs;  // [columns]: the input that each multiplies, or -1. Null if in order
  const uint8_t* integer_table;  // [16], or null
  const float* float_table;      // [16], or null

  bool has_integer_levels() const { return codes <= Codes::kIntegerTable; }
  bool has_offsets() const { return offsets[0].type != FactorType::kNone; }
  int64_t columns() const { return group * groups; }
  int64_t groups_per_chunk() const { return std::max<int32_t>(1, kChunk / int32_t(group)); }
  int64_t group_bytes() const { return group / kPiece * bits * sizeof(Bits); }
  int64_t chunk_bytes() const { return header_bytes + groups_per_chunk() * group_bytes(); }
};

}  // namespace rollserve
