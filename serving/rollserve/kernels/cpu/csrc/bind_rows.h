// The ops that move rows about, and that bring them from Python and back.
#pragma once

#include "bind_arrays.h"

namespace rollserve {

inline Rows multiply_rows(Stream& stream, const Rows& x, const Rows& factors,
                          const Rows* residual) {
  REQUIRE(factors.count == x.count || factors.count == 1);
  REQUIRE(factors.width == x.width || factors.width == 1);
  const Rows out = stream.output(x.count, x.width);
  const MultiplyArgs args{stream.hold(x),
                          stream.hold(factors),
                          hold_residual(stream, residual, out),
                          out.data(),
                          x.count,
                          x.width,
                          factors.width == 1,
                          factors.count == 1 ? 0 : factors.width};
  stream.add([args] { multiply(args); });
  return out;
}

inline Rows columns(Stream& stream, const Rows& x, int64_t start, int64_t end) {
  REQUIRE(start >= 0 && start <= end && end <= x.width);
  const Rows out = stream.output(x.count, end - start);
  stream.add([=, from = stream.hold(x), to = out.data(), rows = x.count, width = x.width] {
    for (int64_t row = 0; row < rows; ++row) {
      std::copy(from + row * width + start, from + row * width + end, to + row * (end - start));
    }
  });
  return out;
}

inline Rows concatenate(Stream& stream, const std::vector<Rows>& parts) {
  REQUIRE(!parts.empty());
  int64_t total = 0;
  for (const Rows& part : parts) {
    REQUIRE(part.count == parts[0].count);
    total += part.width;
  }
  const Rows out = stream.output(parts[0].count, total);
  int64_t column = 0;
  for (const Rows& part : parts) {
    stream.add(
        [=, from = stream.hold(part), to = out.data(), rows = part.count, width = part.width] {
          for (int64_t row = 0; row < rows; ++row) {
            std::copy_n(from + row * width, width, to + row * total + column);
          }
        });
    column += part.width;
  }
  return out;
}

inline Rows select(Stream& stream, const Rows& x, Indices rows) {
  stream.check([rows, count = x.count] { REQUIRE(reach(rows) <= count); });
  const Rows out = stream.output(rows.size(), x.width);
  stream.add([rows, width = x.width, from = stream.hold(x), to = out.data()] {
    for (size_t i = 0; i < rows.size(); ++i)
      std::copy_n(from + rows(i) * width, width, to + i * width);
  });
  return out;
}

inline Rows zeros(Stream& stream, int64_t count, int64_t width) {
  REQUIRE(count >= 0 && width >= 0);
  const Rows out = stream.output(count, width);
  stream.add([to = out.data(), size = count * width] { std::fill_n(to, size, 0.f); });
  return out;
}

inline void scatter(Stream& stream, const Rows& x, Indices rows, const Rows& into) {
  REQUIRE(dim(rows, 0) == x.count && x.width == into.width && x.buffer != into.buffer);
  stream.check([rows, count = into.count] { REQUIRE(reach(rows) <= count); });
  stream.add([rows, width = x.width, from = stream.hold(x), to = stream.hold(into)] {
    for (size_t i = 0; i < rows.size(); ++i)
      std::copy_n(from + i * width, width, to + rows(i) * width);
  });
}

inline Rows copy_of(Floats<2> array) {
  const Rows rows{dim(array, 0), dim(array, 1)};
  std::copy_n(array.data(), array.size(), rows.data());
  return rows;
}

// Runs all that is queued, and gives a view of the rows.
inline NumPy result(Stream& stream, const Rows& rows) {
  const Stream queued = std::exchange(stream, {});
  {
    nb::gil_scoped_release unlocked;
    queued.run();
  }
  return NumPy(rows.data(), {size_t(rows.count), size_t(rows.width)}, nb::find(rows));
}

}  // namespace rollserve
