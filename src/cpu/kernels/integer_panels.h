// Outer products of integer weights with many rows of input, in register tiles.
//
// The weights are copied into a panel with an output in each lane, which stays in the L1 cache.
// Four bytes of the input at a time are broadcast from where they lie.
#pragma once

#include "cpu/kernels/dots.h"
#include "cpu/kernels/integer_formats.h"
#include "cpu/kernels/panels.h"
#include "cpu/kernels/sums.h"

namespace dw::cpu::inline DW_ISA {

// Fetches the next panels' weights a few cache lines at a time.
struct Lookahead {
  const char* start;
  int64_t bytes;
  int64_t per_call;
  int64_t done = 0;

  DW_INLINE void advance() {
    for (const int64_t end = lesser(done + per_call, bytes); done < end; done += 64) {
      prefetch<kIntoL2>(start, done);
    }
  }
};

template <class Format, bool kHasDots>
class IntegerPanel {
 public:
  static constexpr bool kIsInt4 = std::is_same_v<Format, Nibbles>;
  static constexpr int64_t kPerStep = kIsInt4 ? 4 : 2;  // columns in a lane
  static constexpr int64_t kSteps = 8 * kLanes;
  static constexpr int64_t kColumns = kSteps * kPerStep;

  // NOLINTNEXTLINE(*-member-init): only what was filled is read.
  DW_INLINE explicit IntegerPanel(const Piece& piece)
      : weights_(piece.weights), blocks_(piece, kIsInt4 ? kGroupUnit : kColumns) {}

  [[nodiscard]] DW_INLINE int64_t blocks_per_row() const { return blocks_.per_row; }

  // Takes `count` outputs from `first` on, at the columns from `column` on. Lanes past the last
  // output repeat it.
  DW_INLINE void fill(int64_t first, int64_t count, int64_t column) {
    column_ = column;
    width_ = lesser(kColumns, weights_.width - column);
    for (size_t half = 0; half < 2; ++half) {
      std::array<int64_t, kLanes> outputs{};
      for (size_t i = 0; i < kLanes; ++i) {
        outputs[i] = first + lesser(static_cast<int64_t>((half * kLanes) + i), count - 1);
      }
      fill_codes(outputs, half);
      if (kIsInt4 || column == 0 || weights_.groups_per_row > 1) fill_scales(outputs, half);
    }
  }

  // Adds the products with kHeight rows of input to their sums.
  template <size_t kHeight>
  DW_INLINE void multiply(const InputRows& rows, int64_t first, FloatRows sums,
                          Lookahead& ahead) const {
    for (int64_t block = 0, column = 0; column < width_; ++block, column += blocks_.columns) {
      ahead.advance();
      const auto add = [&](int64_t row, size_t half, Ints exact, float scale) DW_INLINED {
        float* const to = sums.row(first + row) + (half * kLanes);
        const Floats factor = scales_[static_cast<size_t>(block)][half] * Floats(scale);
        xsimd::fma(xsimd::to_float(exact), factor, Floats::load_unaligned(to)).store_unaligned(to);
      };
      const auto input = [&](int64_t row) { return rows.row(first + row); };
      add_block<kHeight>(Format{}, column, input, add);
    }
  }

 private:
  using Pair = std::array<Ints, 2>;

  DW_INLINE void fill_codes(const std::array<int64_t, kLanes>& outputs, size_t half) {
    const int64_t row_bytes = weights_.row_bytes();
    for (int64_t column = 0; column < width_; column += 2 * kLanes * kPerStep) {
      const int64_t offset = (column_ + column) / (kIsInt4 ? 2 : 1);
      Square square{};
      const auto load = [&](int64_t bytes) DW_INLINED {
        DW_UNROLL
        for (size_t i = 0; i < kLanes; ++i) {
          square[i] = read_first<Floats>(weights_.codes + (outputs[i] * row_bytes) + offset, bytes);
        }
      };
      offset + kVectorBytes <= row_bytes ? load(kVectorBytes) : load(row_bytes - offset);
      transpose(square);
      Pair* const to = &codes_[static_cast<size_t>(column / kPerStep)];
      DW_UNROLL
      for (size_t i = 0; i < kLanes; ++i) {
        to[2 * i][half] = Format::evens(xsimd::bitwise_cast<int32_t>(square[i]));
        to[(2 * i) + 1][half] = Format::odds(xsimd::bitwise_cast<int32_t>(square[i]));
      }
    }
  }

  DW_INLINE void fill_scales(const std::array<int64_t, kLanes>& outputs, size_t half) {
    const int64_t first = column_ / blocks_.columns;
    const int64_t count = divide_up(width_, blocks_.columns);
    std::array<float, (kLanes + 1) * kLanes> loaded;  // NOLINT(*-member-init)
    Square square{};
    for (size_t i = 0; i < kLanes; ++i) {
      blocks_.load_scales(weights_, (outputs[i] * blocks_.per_row) + first, count,
                          &loaded[i * kLanes]);
    }
    DW_UNROLL
    for (size_t i = 0; i < kLanes; ++i) square[i] = Floats::load_unaligned(&loaded[i * kLanes]);
    transpose(square);
    DW_UNROLL
    for (size_t i = 0; i < kLanes; ++i) scales_[i][half] = square[i];
  }

  template <size_t kHeight, class Input, class Add>
  DW_INLINE void add_block(Nibbles /*format*/, int64_t column, const Input& input,
                           const Add& add) const {
    const auto lane = static_cast<size_t>(column % Nibbles::kColumns / 8);
    const auto x = [&](size_t row) -> const Nibbles::Input& {
      const auto* const all =
          reinterpret_cast<const Nibbles::Input*>(input(static_cast<int64_t>(row)));
      return all[(column_ + column) / Nibbles::kColumns];
    };
    std::array<std::array<QuadSum<kHasDots>, 2>, kHeight> sums{};
    DW_UNROLL
    for (size_t row = 0; row < kHeight; ++row) {
      sums[row].fill(QuadSum<kHasDots>::from(Ints(x(row).starts[lane])));
    }
    const Pair* codes = &codes_[static_cast<size_t>(column / kPerStep)];
    DW_ROLLED
    for (size_t own = lane; own < lane + Nibbles::kBlockLanes; ++own, codes += 2) {
      DW_UNROLL
      for (size_t i = 0; i < 2 * kHeight; ++i) {
        const size_t row = i % kHeight;
        const Ints four((i < kHeight ? x(row).evens : x(row).odds)[own]);
        sums[row][0].add(codes[i / kHeight][0], four);
        sums[row][1].add(codes[i / kHeight][1], four);
      }
    }
    DW_UNROLL
    for (size_t i = 0; i < 2 * kHeight; ++i) {
      const size_t row = i / 2;
      add(static_cast<int64_t>(row), i % 2, sums[row][i % 2].total(Ints(x(row).starts[lane])),
          x(row).scales[lane]);
    }
  }

  template <size_t kHeight, class Input, class Add>
  DW_INLINE void add_block(Octets /*format*/, int64_t column, const Input& input,
                           const Add& add) const {
    auto sums = filled<kHeight>(filled<2>(Ints(0)));
    const int64_t end = divide_up(lesser(column + blocks_.columns, width_), 4) * 2;
    for (int64_t step = column / 2; step < end; ++step) {
      const auto [low, high] = codes_[static_cast<size_t>(step)];
      DW_UNROLL
      for (size_t row = 0; row < kHeight; ++row) {
        const char* const values = input(static_cast<int64_t>(row)) + Octets::kValuesAt;
        const Ints two(read<int32_t>(values + (2 * column_) + (4 * step)));
        sums[row] = {add_pairs<kHasDots>(sums[row][0], low, two),
                     add_pairs<kHasDots>(sums[row][1], high, two)};
      }
    }
    DW_UNROLL
    for (size_t i = 0; i < 2 * kHeight; ++i) {
      const auto row = static_cast<int64_t>(i / 2);
      add(row, i % 2, sums[i / 2][i % 2], read<float>(input(row)));
    }
  }

  alignas(64) std::array<Pair, kSteps> codes_;
  std::array<std::array<Floats, 2>, kLanes> scales_;  // of each block
  Weights weights_;
  Blocks blocks_;
  int64_t column_;
  int64_t width_;
};

// Computes all of a piece's dot products.
template <class Format, bool kHasDots>
DW_FLATTEN void integer_panels(const Piece& piece, const InputRows rows) {
  constexpr size_t kWithFewRegisters = kHasDots ? 6 : 4;
  constexpr size_t kHeight = kHasManyRegisters ? 8 : kWithFewRegisters;
  const Weights weights = piece.weights;
  IntegerPanel<Format, kHasDots> panel(piece);
  const int64_t calls = panel.blocks_per_row() * divide_up(rows.count, kHeight);
  for (int64_t output = 0; output < piece.count; output += kPanelWidth) {
    const FloatRows sums{.data = piece.sums + output, .stride = piece.stride};
    for (int64_t row = 0; row < rows.count; ++row) std::memset(sums.row(row), 0, 2 * kVectorBytes);
    const int64_t count = lesser(kPanelWidth, piece.count - output);
    const WeightRow next = weights.row(piece.first + output + count);
    const int64_t bytes = kPanelWidth * weights.row_bytes();
    Lookahead ahead{.start = next.codes, .bytes = bytes, .per_call = divide_up(bytes, calls)};
    const int64_t scale_bytes = kPanelWidth * weights.groups_per_row * weights.scale_stride;
    Lookahead{.start = next.scales, .bytes = scale_bytes, .per_call = scale_bytes}.advance();
    for (int64_t column = 0; column < weights.width; column += panel.kColumns) {
      panel.fill(piece.first + output, count, column);
      for_each_tile<kHeight>(rows.count, [&]<size_t kRows>(int64_t row) DW_INLINED {
        panel.template multiply<kRows>(rows, row, sums, ahead);
      });
    }
  }
}

}  // namespace dw::cpu::inline DW_ISA
