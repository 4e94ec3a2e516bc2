// Rounding with error feedback, on both devices: each column is rounded after the errors of those
// before it have been added in, weighed by coefficients from a Hessian. The search for its scales
// is here too.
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

// One scale to try on one group of columns, for each of a matrix's rows.
struct Trial {
  const float* values;
  const float* importance;
  int64_t cols;
};

// `number` counts the trials of a search, in the order of its `scales`.
INLINE Trial trial_of(const Search& task, int64_t number) {
  const int64_t group = number / task.candidates;
  const int64_t left = group % task.groups * task.group_cols;
  const int64_t column = group / task.groups * task.cols + left;
  return {task.values + column * task.rows, task.importance + column,
          lesser(task.group_cols, task.cols - left)};
}

template <Element E>
INLINE float squared_error(float value, float scale, const Format& format) {
  const float error = nearest_value<E>(value, scale, format) - value;
  return error * error;
}

}  // namespace fp8conv
