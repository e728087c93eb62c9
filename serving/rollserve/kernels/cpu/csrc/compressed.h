// The format of bf16 weights that are compressed without loss, to about 12 bits each.
//
// A weight's high byte has its sign and most of its exponent, and in a trained matrix nearly all
// are among 16 values. So a panel keeps the low bytes, and four bits that look the high byte up. A
// decode step, which waits for memory, then reads a quarter less.
#pragma once

#include "panels.h"

#if COMPRESSES_BF16
namespace rollserve::compressed {

// The byte instructions work on each 128 bits apart, so the same code serves both widths.
#if defined(__AVX512F__)
#define INTRINSIC(name) _mm512_##name
using Raw = __m512i;
#else
#define INTRINSIC(name) _mm256_##name
using Raw = __m256i;
#endif
typedef uint8_t Octets __attribute__((vector_size(4 * kLanes)));

// A group is four depths of a panel. In bf16 that is [2 pairs of depths, 2 vectors].
constexpr int kVecBytes = 4 * kLanes, kPlainBytes = 4 * kVecBytes;

struct Group {
  Octets low[2];  // for each pair of depths
  Octets codes;   // the first pair's in each byte's low half
};

// A high byte that is not in the table. In SmolLM2, about one weight in 6,000 has one.
struct Escape {
  int32_t group;  // -1 ends the list
  uint8_t index;  // in the group's [2 pairs of depths, kVecBytes]
  uint8_t high;
};

// A panel is its table, then its escapes in order, and at its end its groups.
struct Header {
  uint8_t table[16];
};

ALWAYS_INLINE Octets look_up(const Header& header, Octets codes) {
#if defined(__AVX512F__)
  const Raw table = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(header.table));
#else
  const Raw table = _mm256_broadcastsi128_si256(load<__m128i>(header.table));
#endif
  return (Octets)INTRINSIC(shuffle_epi8)(table, (Raw)codes);
}

// Decodes one panel's groups, in order.
class Reader {
 public:
  Reader() = default;
  Reader(const Panels& weight, int64_t panel)
      : header_(reinterpret_cast<const Header*>(panel_start(weight, panel))),
        escape_(reinterpret_cast<const Escape*>(header_ + 1)),
        groups_(reinterpret_cast<const Group*>(panel_start(weight, panel + 1)) - weight.depth / 4) {
  }

  const char* address(int32_t group) const {
    return reinterpret_cast<const char*>(groups_ + group);
  }

  ALWAYS_INLINE void high_bytes(int32_t group, Octets (&high)[2]) {
    const Octets codes = load<Octets>(&groups_[group].codes);
    high[0] = look_up(*header_, codes & 15);
    high[1] = look_up(*header_, (Octets)((Bits)codes >> 4) & 15);
    for (; __builtin_expect(escape_->group == group, 0); ++escape_) {
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        // The bytes 0, 1, 2 and so on. Made here, they take no register from the loop around.
        const Octets indices = (Octets)(pinned(lane_numbers()) * 0x04040404 + 0x03020100);
        const uint8_t index = escape_->index - pair * kVecBytes;
        high[pair] = indices == index ? escape_->high + Octets{} : high[pair];
      }
    }
  }

  // Gives a pair of depths as plain bf16 panels have it.
  ALWAYS_INLINE void words(int32_t group, int pair, Octets high, Bits (&vectors)[2]) const {
    const Octets low = load<Octets>(&groups_[group].low[pair]);
    vectors[0] = (Bits)INTRINSIC(unpacklo_epi8)((Raw)low, (Raw)high);
    vectors[1] = (Bits)INTRINSIC(unpackhi_epi8)((Raw)low, (Raw)high);
  }

  // Writes a group to its place in a plain panel.
  ALWAYS_INLINE void expand(int32_t group, Bits* plain) {
    Octets high[2];
    high_bytes(group, high);
    UNROLL for (int pair = 0; pair < 2; ++pair) {
      Bits vectors[2];
      words(group, pair, high[pair], vectors);
      UNROLL for (int v = 0; v < 2; ++v) plain[4 * group + 2 * pair + v] = vectors[v];
    }
  }

 private:
  const Header* header_;
  const Escape* escape_;
  const Group* groups_;
};

}  // namespace rollserve::compressed
#endif
