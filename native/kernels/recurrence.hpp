// What the kernels of layers with a recurrent state are given.
#pragma once

#include "kernels/kernels.hpp"

namespace sonnx {

// One head of linear attention, on some columns of its state S [k_size, v_size]. Rows of the operands are tokens:
//   u = beta (v - k' (decay S))      S = decay S + k u'      y = scale q' S
struct Recurrence {
  static constexpr int kMostColumns = 64;  // of `scratch`

  int64_t tokens, k_size, v_size;
  int64_t first_column, end_column;
  Strided query, key, value;
  Strided decay;  // a factor for the head, or with `decay_by_key` for each row of S
  Strided beta;   // without data, u = v
  bool decay_by_key;
  int64_t queries, query_stride;  // several query heads may read one state; their outputs are neighbours
  float scale;

  const float* past;
  float* present;
  float* states;  // null, or where S goes after each token
  float* y;
  int64_t states_stride, y_stride;
  float* scratch;  // k_size * kMostColumns
};

}  // namespace sonnx
