// Compresses plain bf16 panels to the format of compressed.h.
#include <numeric>
#include <stdexcept>
#include <vector>

#include "compressed.h"

#if COMPRESSES_BF16
namespace rollserve {
using namespace compressed;
namespace {

// The low byte of each 16 bits, in the order that Reader::words undoes.
Octets low_bytes(Bits first, Bits second) {
  return (Octets)INTRINSIC(packus_epi16)((Raw)(first & 0x00ff00ff), (Raw)(second & 0x00ff00ff));
}

bool are_equal(Octets a, Octets b) {
#if defined(__AVX512F__)
  return !_mm512_cmpneq_epi8_mask((Raw)a, (Raw)b);
#else
  return _mm256_movemask_epi8((Raw)(a == b)) == -1;
#endif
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

// Calls put_group(its number, the group) for each of a panel's groups, and put_escape(escape).
template <class PutGroup, class PutEscape>
void encode(const uint8_t* plain, int64_t groups, const Header& header, PutGroup put_group,
            PutEscape put_escape) {
  for (int32_t number = 0; number < groups; ++number, plain += kPlainBytes) {
    Group group{};
    for (int pair = 0; pair < 2; ++pair) {
      const Bits first = load<Bits>(plain + 2 * pair * kVecBytes);
      const Bits second = load<Bits>(plain + (2 * pair + 1) * kVecBytes);
      const Octets high = low_bytes(first >> 8, second >> 8);
      group.low[pair] = low_bytes(first, second);
      Octets codes{};
      UNROLL for (int code = 1; code < 16; ++code) {
        codes = high == header.table[code] ? uint8_t(code) + Octets{} : codes;
      }
      group.codes |= (Octets)((Bits)codes << 4 * pair);
      const Octets decoded = look_up(header, codes);
      if (are_equal(decoded, high)) continue;
      for (int i = 0; i < kVecBytes; ++i) {
        if (decoded[i] != high[i])
          put_escape(Escape{number, uint8_t(pair * kVecBytes + i), high[i]});
      }
    }
    put_group(number, group);
  }
}

}  // namespace

int64_t compressed_panel_bytes(const Panels& plain) {
  const int64_t groups = plain.depth / 4;
  std::vector<int64_t> escapes(plain.count);
  parallel_for(plain.count, [&](int64_t panel) {
    const auto* from = reinterpret_cast<const uint8_t*>(panel_start(plain, panel));
    const auto count = [&](Escape) { ++escapes[panel]; };
    encode(from, groups, header_of(from, groups), [](int32_t, const Group&) {}, count);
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
    const auto put_group = [&](int32_t number, const Group& group) {
      store(first_group + number * sizeof(Group), group);
    };
    encode(from, groups, header, put_group, [&](Escape escape) {
      if (first_group - to < int64_t(sizeof(Escape) + sizeof(int32_t))) {
        throw std::invalid_argument("a panel has no room for its escapes");
      }
      store(std::exchange(to, to + sizeof(Escape)), escape);
    });
    store(to, int32_t{-1});
  });
}

}  // namespace rollserve
#endif
