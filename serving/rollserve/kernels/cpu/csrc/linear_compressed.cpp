// The linear kernel on bf16 weights that are compressed without loss, to about 12 bits each.
//
// A weight's high byte has its sign and most of its exponent, and in a trained matrix nearly all
// are among 16 values. So a panel keeps the low bytes, and four bits that look the high byte up. A
// decode step, which waits for memory, then reads a quarter less. The sums are those of linear.cpp,
// in the same order.
#include <numeric>
#include <stdexcept>

#include "panels.h"

#if COMPRESSES_BF16
namespace rollserve {
namespace {

// A group is four depths of a panel. In bf16 that is [2 pairs of depths, 2 vectors].
constexpr int kVecBytes = 4 * kLanes, kPlainBytes = 4 * kVecBytes;

struct Group {
  __m256i low[2];  // for each pair of depths
  __m256i codes;   // the first pair's in each byte's low half
};

// The high bytes of a group that has one which is not in the table.
struct Escape {
  int32_t group;  // -1 ends the list
  uint8_t high[2][kVecBytes];
};

// A panel is its table, then its escapes in order, and at its end its groups.
struct Header {
  uint8_t table[16];
};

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

  ALWAYS_INLINE void high_bytes(int32_t group, __m256i (&high)[2]) {
    if (__builtin_expect(escape_->group == group, 0)) {
      UNROLL for (int pair = 0; pair < 2; ++pair) high[pair] = load<__m256i>(escape_->high[pair]);
      ++escape_;
      return;
    }
    const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(header_->table));
    const __m256i codes = load<__m256i>(&groups_[group].codes), half = _mm256_set1_epi8(15);
    high[0] = _mm256_shuffle_epi8(table, codes & half);
    high[1] = _mm256_shuffle_epi8(table, _mm256_srli_epi16(codes, 4) & half);
  }

  // Gives a pair of depths as plain bf16 panels have it.
  ALWAYS_INLINE void words(int32_t group, int pair, __m256i high, Bits (&vectors)[2]) const {
    const __m256i low = load<__m256i>(&groups_[group].low[pair]);
    vectors[0] = (Bits)_mm256_unpacklo_epi8(low, high);
    vectors[1] = (Bits)_mm256_unpackhi_epi8(low, high);
  }

  // Writes a group to its place in a plain panel.
  ALWAYS_INLINE void expand(int32_t group, Bits* plain) {
    __m256i high[2];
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

// Free to reorder a group's products, GCC decodes far ahead of them, and spills.
struct InOrder : Fp32Dot {
  static ALWAYS_INLINE Vec add(Vec sums, Bits a, Bits b) {
    Vec result = Fp32Dot::add(sums, a, b);
    asm volatile("" : "+x"(result) : : "memory");
    return result;
  }
};

template <class Dot, int Rows>
ALWAYS_INLINE void add_pair(Vec (&sums)[Rows][2], const Word* x, int64_t depth,
                            const Bits (&w)[2]) {
  tile<Dot, 2>(sums, x, depth, [&](int64_t k, Bits* widened) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < 2; ++v) widened[v] = k ? w[v] & 0xffff0000 : w[v] << 16;
  });
}

// A lone tile of few rows decodes in registers. Otherwise a job's first tile expands the panel to
// plain bf16, which it and the later ones read.
enum class Pass { kOnly, kFirst, kLater };
thread_local Scratch plain_panel;
constexpr int kLead = 4;  // groups by which it expands ahead of its own products, to free registers
constexpr int kPrefetchBytes = 2048;

template <Pass kPass, int Rows, int NumPanels>
NO_INLINE void multiply(const LinearArgs& a, int64_t row, int64_t panel, Bits* plain) {
  const int64_t depth = a.weight.depth;
  const Word* x = reinterpret_cast<const Word*>(a.x + row * depth);
  Reader readers[NumPanels];
  UNROLL for (int p = 0; p < NumPanels; ++p) readers[p] = Reader(a.weight, panel + p);
  for (int32_t group = 0; kPass == Pass::kFirst && group < kLead; ++group)
    readers[0].expand(group, plain);
  Vec sums[NumPanels][Rows][2] = {};
  for (int32_t group = 0; group < depth / 4; ++group) {
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      if (Rows > 1 && kPass != Pass::kLater) {  // a lone row does better with the hardware's
        prefetch(readers[p].address(group) + kPrefetchBytes);
        prefetch(readers[p].address(group) + kPrefetchBytes + sizeof(Group) / 2);
      }
      __m256i high[2];
      if (kPass == Pass::kOnly) readers[p].high_bytes(group, high);
      if (kPass == Pass::kFirst && group + kLead < depth / 4)
        readers[p].expand(group + kLead, plain);
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        Bits w[2];
        if (kPass == Pass::kOnly) readers[p].words(group, pair, high[pair], w);
        UNROLL for (int v = 0; kPass != Pass::kOnly && v < 2; ++v) w[v] =
            plain[4 * group + 2 * pair + v];
        add_pair<std::conditional_t<Rows <= 3, InOrder, Fp32Dot>>(sums[p], x + 4 * group + 2 * pair,
                                                                  depth, w);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int p = 0; p < NumPanels; ++p) {
      epilogue(a, row + r, panel + p, sums[p][r][0], sums[p][r][1]);
    }
  }
}

// Finds a panel's 16 commonest high bytes, from a quarter of it.
Header header_of(const uint8_t* plain, int64_t groups) {
  int32_t counts[256] = {};
  for (int64_t group = 0; group < groups; group += 4) {
    for (int at = 1; at < kPlainBytes; at += 2) ++counts[plain[group * kPlainBytes + at]];
  }
  uint8_t bytes[256];
  std::iota(bytes, bytes + 256, 0);
  std::partial_sort(bytes, bytes + 16, bytes + 256,
                    [&](int a, int b) { return counts[a] > counts[b]; });
  return load<Header>(bytes);
}

// Calls put(its number, the group, its escape or null) for each of a panel's groups.
template <class Put>
void encode(const uint8_t* plain, int64_t groups, const Header& header, Put put) {
  for (int32_t number = 0; number < groups; ++number, plain += kPlainBytes) {
    Group group{};
    Escape escape{number, {}};
    bool is_coded = true;
    for (int pair = 0; pair < 2; ++pair) {
      const __m256i first = load<__m256i>(plain + 2 * pair * kVecBytes);
      const __m256i second = load<__m256i>(plain + (2 * pair + 1) * kVecBytes);
      const __m256i byte = _mm256_set1_epi16(255);
      const __m256i high =
          _mm256_packus_epi16(_mm256_srli_epi16(first, 8), _mm256_srli_epi16(second, 8));
      group.low[pair] = _mm256_packus_epi16(first & byte, second & byte);
      store(escape.high[pair], high);
      __m256i found{};
      UNROLL for (int code = 0; code < 16; ++code) {
        const __m256i matches = _mm256_cmpeq_epi8(high, _mm256_set1_epi8(header.table[code]));
        group.codes |= matches & _mm256_set1_epi8(code << 4 * pair);
        found |= matches;
      }
      is_coded &= _mm256_movemask_epi8(found) == -1;
    }
    put(number, group, is_coded ? nullptr : &escape);
  }
}

}  // namespace

int64_t compressed_panel_bytes(const Panels& plain) {
  const int64_t groups = plain.depth / 4;
  std::vector<int64_t> escapes(plain.count);
  parallel_for(plain.count, [&](int64_t panel) {
    const auto* from = reinterpret_cast<const uint8_t*>(panel_start(plain, panel));
    encode(from, groups, header_of(from, groups), [&](int32_t, const Group&, const Escape* escape) {
      if (escape) ++escapes[panel];
    });
  });
  const int64_t most = *std::max_element(escapes.begin(), escapes.end());
  const int64_t before = sizeof(Header) + most * sizeof(Escape) + sizeof(int32_t);
  return round_up(before + groups * sizeof(Group), kCacheLine);
}

void compress(const Panels& plain, char* out, int64_t panel_bytes) {
  const int64_t groups = plain.depth / 4;
  parallel_for(plain.count, [&](int64_t panel) {
    const auto* from = reinterpret_cast<const uint8_t*>(panel_start(plain, panel));
    char* to = out + panel * panel_bytes;
    char* const first_group = to + panel_bytes - groups * sizeof(Group);
    const Header header = header_of(from, groups);
    store(std::exchange(to, to + sizeof header), header);
    encode(from, groups, header, [&](int32_t number, const Group& group, const Escape* escape) {
      store(first_group + number * sizeof(Group), group);
      if (!escape) return;
      if (first_group - to < int64_t(sizeof(Escape) + sizeof(int32_t))) {
        throw std::invalid_argument("a panel has no room for its escapes");
      }
      store(std::exchange(to, to + sizeof(Escape)), *escape);
    });
    store(to, int32_t{-1});
  });
}

void linear_compressed(const LinearArgs& a) {
  multiply_all(a, [&](auto rows, auto panels, int64_t row, int64_t panel, Prefetch fetch) {
    constexpr int kRows = decltype(rows)::value, kPanels = decltype(panels)::value;
    if constexpr (kPanels == 1) {
      if (fetch.among > 1 || kRows == kTileRows) {
        Bits* plain = plain_panel.reserve<Bits>(a.weight.depth);
        if (fetch.is_first) return multiply<Pass::kFirst, kRows, 1>(a, row, panel, plain);
        return multiply<Pass::kLater, kRows, 1>(a, row, panel, plain);
      }
    }
    multiply<Pass::kOnly, kRows, kPanels>(a, row, panel, nullptr);
  });
}

void embed_compressed(const Panels& weight, int32_t id, float* out) {
  Reader reader(weight, id / kPanelWidth);
  const int column = id % kPanelWidth;
  for (int32_t group = 0; group < weight.depth / 4; ++group) {
    __m256i high[2];
    reader.high_bytes(group, high);
    for (int pair = 0; pair < 2; ++pair) {
      Bits w[2];
      reader.words(group, pair, high[pair], w);
      const uint32_t word = w[column / kLanes][column % kLanes];
      store(out + 4 * group + 2 * pair, word << 16);
      store(out + 4 * group + 2 * pair + 1, word & 0xffff0000);
    }
  }
}

}  // namespace rollserve
#endif
