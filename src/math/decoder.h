// A transformer decoder layer, as four matmuls and an attention.
#pragma once

#include "core/sizes.h"
#include "math/attention.h"
#include "math/matmul.h"

namespace dw {

// A decoder layer: dw_layer, checked.
struct Layer {
  int64_t width;
  Norm attention_norm;
  Matrix qkv[kMatrices];  // NOLINT(*-avoid-c-arrays)
  Heads heads;
  Matrix projection;
  Norm mlp_norm;
  Matrix activated;
  Matrix linear;
  Function activation;
  Matrix down;

  // Returns the workspace's size in floats. Every array in it starts on a boundary of four floats.
  [[nodiscard]] DW_INLINE int64_t workspace_floats(int64_t rows) const {
    return room(rows, heads.input_width()) + room(rows, context_width()) + room(rows, width) +
           room(rows, activated.outputs);
  }

  // Runs the layer on a back end, which has matmul(job) and attend(attention).
  template <class BackEnd>
  DW_INLINE void run(BackEnd& back_end, int64_t rows, Values input, Values output,
                     Values workspace) const {
    const Values heads_in = workspace;
    const Values context = heads_in.from(room(rows, heads.input_width()));
    const Values middle = context.from(room(rows, context_width()));
    const Values inner = middle.from(room(rows, width));
    constexpr Function kNone = Function::kIdentity;
    back_end.matmul({.rows = rows,
                     .inputs = width,
                     .input = input,
                     .norm = attention_norm,
                     .matrices = {qkv[0], qkv[1], qkv[2]},
                     .activation = kNone,
                     .output = heads_in});
    back_end.attend({.heads = heads, .input = heads_in, .output = context});
    back_end.matmul({.rows = rows,
                     .inputs = context_width(),
                     .input = context,
                     .matrices = {projection},
                     .activation = kNone,
                     .residual = input,
                     .output = middle});
    back_end.matmul({.rows = rows,
                     .inputs = width,
                     .input = middle,
                     .norm = mlp_norm,
                     .matrices = {activated},
                     .linear = linear,
                     .activation = activation,
                     .output = inner});
    back_end.matmul({.rows = rows,
                     .inputs = activated.outputs,
                     .input = inner,
                     .matrices = {down},
                     .activation = kNone,
                     .residual = middle,
                     .output = output});
  }

  [[nodiscard]] DW_INLINE int64_t context_width() const {
    return int64_t{heads.queries} * heads.size;
  }

 private:
  DW_INLINE static int64_t room(int64_t rows, int64_t columns) {
    return divide_up(rows * columns, 4) * 4;
  }
};

// One decode step through consecutive layers: dw_decoding, less what only the attention needs.
struct Decoding {
  const Layer* layers;
  int64_t layer_count;
  int64_t rows;
  Values input;
  Values outputs;
  Values workspace;

  template <class BackEnd>
  DW_INLINE void run(BackEnd& back_end) const {
    Values hidden = input;
    for (int64_t index = 0; index < layer_count; ++index) {
      const Values output = outputs.from(index * rows * layers[index].width);
      layers[index].run(back_end, rows, hidden, output, workspace);
      hidden = output;
    }
  }
};

}  // namespace dw
