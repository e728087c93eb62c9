// Prints one core's peak rate with each multiplying instruction that it has, on registers alone.
// A line is the operands' bits, the instruction's name and the operations a second.
// An argument sets the number of steps to time for each.
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "amx.h"
#include "instruction_sets.h"
#include "quantization.h"

using namespace rollserve;

int timed_steps = 1 << 25;

template <class F>
void report(int bits, const char* name, int64_t products, F step) {
  step(timed_steps / 8);  // for the core's clock to settle
  const auto began = std::chrono::steady_clock::now();
  step(timed_steps);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
  std::printf("%d %s %g\n", bits, name, 2. * products * timed_steps / seconds.count());
}

// Each sum has an operand of its own, or the compiler would multiply once for all of them.
template <class Sums, class Add>
void report_vectors(int bits, const char* name, int per_lane, Add add) {
  constexpr int kSums = kTileSums + 2;
  report(bits, name, kSums * kLanes * per_lane, [&](int steps) {
    Sums sums[kSums] = {};
    Bits operand{};
    for (; steps > 0; --steps) {
#pragma GCC unroll 32  // wholly, or the sums would stay in memory
      for (Sums& sum : sums) {
        operand = (Bits)pinned((Ints)operand);
        sum = (Sums)pinned((Ints)add(sum, operand, operand));
      }
    }
  });
}

#define REPORT(bits, name, per_lane, Sums, add) \
  report_vectors<Sums>(bits, name, per_lane,    \
                       [](Sums sums, Bits a, Bits b) { return add(sums, a, b); })

int main(int count, char** arguments) {
  if (count > 1) timed_steps = std::atoi(arguments[1]);
  REPORT(32, "FMA", 1, Vec, Fp32Dot::add);
  REPORT(8, "16-bit-products", 2, Ints, ShortDot::add);
#if HAS_NIBBLE_DOT
  REPORT(4, "vpmaddubsw", 4, Ints, NibbleDot::add);
#endif
#if HAS_BYTE_DOT
  REPORT(8, kSignedLevels ? "dotprod" : "VNNI", 4, Ints, ByteDot::add);
#endif
#if HAS_BF16_DOT
  REPORT(16, "BF16", 2, Vec, Bf16Dot::add);
#endif
#if ON_ARM && HAS_BF16_DOT
  REPORT(16, "BFMMLA", 4, Vec, Bf16Dot::add_2x2);
#endif
#if defined(__ARM_FEATURE_MATMUL_INT8)
  REPORT(8, "i8mm", 8, Ints, ByteDot::add_2x2);
#endif
#if HAS_AMX
  if (!may_use_amx()) return 0;
  amx::configure(16, 16);
  report(16, "AMX", 16 * 16 * 32, [](int steps) {
    for (; steps > 0; steps -= 4)
      amx::for_tiles<4>([](auto t) { amx::add_bf16<decltype(t)::value, amx::kA0, amx::kB0>(); });
  });
  report(8, "AMX", 16 * 16 * 64, [](int steps) {
    for (; steps > 0; steps -= 4)
      amx::for_tiles<4>([](auto t) { amx::add_int8<decltype(t)::value, amx::kA0, amx::kB0>(); });
  });
#endif
}
