// The arrays that Python passes to the ops, and how their sizes are checked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>
#include <vector>

#include "dot.h"
#include "kernels.h"
#include "stream.h"

namespace nb = nanobind;

namespace rollserve {

template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
template <int Dims>
using Floats = Array<float, Dims>;
template <int Dims>
using MaybeFloats = std::optional<Floats<Dims>>;
using Indices = Array<int32_t, 1>;
using Bytes = Array<uint8_t, 2>;
using NumPy = nb::ndarray<nb::numpy, float>;

#define REQUIRE(condition) \
  if (!(condition)) throw nb::value_error("kernel arguments must satisfy " #condition)

template <class A>
int64_t dim(const A& array, int axis) {
  return array.shape(axis);
}

template <class A>
const float* data_or_null(const std::optional<A>& array) {
  return array ? array->data() : nullptr;
}

// The length of the shortest array that all these are indices of.
template <class A>
int64_t reach(const A& indices) {
  if (indices.size() == 0) return 0;
  const auto [least, most] = std::minmax_element(indices.data(), indices.data() + indices.size());
  REQUIRE(*least >= 0);
  return *most + int64_t{1};
}

inline const float* hold_residual(Stream& stream, const Rows* residual, const Rows& out) {
  REQUIRE(!residual || (residual->count == out.count && residual->width == out.width));
  return residual ? stream.hold(*residual) : nullptr;
}

#if HAS_BF16_DOT
constexpr bool kHasBf16 = true;
#else
constexpr bool kHasBf16 = false;
#endif

}  // namespace rollserve
