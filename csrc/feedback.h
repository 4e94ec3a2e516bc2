// Rounding with error feedback, on both devices: each column is rounded after the errors of those
// before it have been added in, weighed by coefficients from a Hessian.
#pragma once

#include "arithmetic.h"

namespace fp8conv {

// Where a matrix's column starts, in an array that has `per_matrix` columns for each.
INLINE int64_t column_start(const Feedback& task, int64_t matrix, int64_t per_matrix, int64_t col) {
  return (matrix * per_matrix + col) * task.rows;
}

INLINE const float* coefficients_of(const Feedback& task, int64_t matrix, int64_t col) {
  return task.coefficients + (matrix * task.cols + col) * task.cols;
}

INLINE const float* scales_of(const Feedback& task, int64_t matrix, int64_t col) {
  const int64_t group = task.group_of[matrix * task.cols + col];
  return task.scales + column_start(task, matrix, task.groups, group);
}

// The value of the code that is nearest to `target`.
template <Element E>
INLINE float nearest_value(float target, float scale, const Format& format) {
  float code;
  CodeType<E>::encode(target / scale, format, code);
  return code * scale;
}

}  // namespace fp8conv
