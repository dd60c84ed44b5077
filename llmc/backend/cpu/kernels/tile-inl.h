// The register tile under matmuls and attention, and the copies that lay out its operands as f32.
#if defined(LLMC_CPU_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LLMC_CPU_TILE_INL_H
#undef LLMC_CPU_TILE_INL_H
#else
#define LLMC_CPU_TILE_INL_H
#endif

#include "llmc/backend/cpu/kernels/vector-inl.h"
#include "llmc/device/cpu_scratch.h"

HWY_BEFORE_NAMESPACE();
namespace llmc::HWY_NAMESPACE {

// The sums take three quarters of the vector registers.
constexpr int64_t tile_rows = lanes == 16 || HWY_ARCH_ARM_A64 ? 12 : 6;
constexpr int64_t tile_cols = 2 * lanes;
static_assert(cpu_tile_rows % tile_rows == 0 && cpu_tile_cols % tile_cols == 0);

// A tile's product pauses for prefetches after this much of its depth, some 400 cycles. A core has as few as ten cache
// misses in flight, so all of a tile's prefetches at once would stall it.
constexpr int64_t stretch_depth = 384 / tile_rows;
constexpr int64_t line_bytes = cache_line_floats * sizeof(float);

// Pulls a rectangle of memory into the cache a few lines at a time, so that the arithmetic hides the wait.
class Prefetcher {
public:
    Prefetcher() = default;
    Prefetcher(Matrix from, int64_t rows, int64_t cols, int64_t steps)
        : row_(from.first.data),
          stride_(from.stride * from.first.element_bytes()),
          row_bytes_(cols * from.first.element_bytes()),
          rows_(rows),
          lines_per_step_(ceil_div(rows * ceil_div(row_bytes_, line_bytes), steps)) {}

    HWY_INLINE void step() {
        for (int64_t line = 0; line < lines_per_step_ && rows_ > 0; ++line) {
            __builtin_prefetch(row_ + offset_, 0, 2);
            offset_ += line_bytes;
            if (offset_ < row_bytes_) continue;
            offset_ = 0;
            row_ += stride_;
            --rows_;
        }
    }

private:
    const std::byte* row_ = nullptr;
    int64_t stride_ = 0, row_bytes_ = 0, rows_ = 0, lines_per_step_ = 0, offset_ = 0;
};

// As Prefetcher, without branches: each step takes the first Cols floats of Rows more rows, and there is no last row.
template <int64_t Rows, int64_t Cols>
class FixedPrefetcher {
public:
    explicit FixedPrefetcher(Matrix from) : row_(from.first.data), stride_(from.stride * from.first.element_bytes()) {}

    HWY_INLINE void step() {
#pragma GCC unroll 4
        for (int64_t row = 0; row < Rows; ++row, row_ += stride_) {
#pragma GCC unroll 16
            for (int64_t col = 0; col < Cols; col += cache_line_floats) {
                __builtin_prefetch(row_ + col * sizeof(float), 0, 2);
            }
        }
    }

private:
    const std::byte* row_;
    int64_t stride_;
};

// Where a product goes: to = product + addend, for the first `rows` and `cols`.
struct Destination {
    Matrix to;
    Matrix addend;  // optional; may be `to`
    int64_t rows = 0, cols = 0;

    HWY_INLINE Destination from(int64_t row, int64_t col) const {
        return {to.from(row, col), addend.from(row, col), rows - row, cols - col};
    }
};

inline HWY_NOINLINE void store_tile_part(const float* sums, const Destination& destination) {
    const Matrix to = destination.to;
    const Matrix addend = destination.addend;
    for (int64_t row = 0; row < std::min(destination.rows, tile_rows); ++row) {
        for_each_span(std::min(destination.cols, tile_cols), [=](Span span) {
            const Floats sum = load(sums + row * tile_cols + span.first);
            to[row].set(span, addend ? sum + addend[row][span] : sum);
        });
    }
}

// The product of a[row * RowStep + k * DepthStep] and b[k * b_step + col], over k below `depth`. It reads a whole
// tile's rows and columns, whatever part is stored. Each sum is taken in the order of k. The prefetchers take a step
// for each whole stretch of the depth.
template <int64_t RowStep, int64_t DepthStep, class... Prefetchers>
HWY_INLINE void multiply_tile(const float* a, const float* b, int64_t b_step, int64_t depth,
                              const Destination& destination, Prefetchers&... prefetchers) {
    Floats left[tile_rows], right[tile_rows];  // std::array's constructor is not compiled for this instruction set
#pragma GCC unroll 12
    for (int64_t row = 0; row < tile_rows; ++row) left[row] = right[row] = splat(0);

    const auto add_product = [&]() __attribute__((always_inline)) {
        const Floats b_left = load(b);
        const Floats b_right = load(b + lanes);
#pragma GCC unroll 12
        for (int64_t row = 0; row < tile_rows; ++row) {
            const Floats factor = splat(a[row * RowStep]);
            left[row] = hn::MulAdd(factor, b_left, left[row]);
            right[row] = hn::MulAdd(factor, b_right, right[row]);
        }
        a += DepthStep;
        b += b_step;
    };
    for (; depth >= stretch_depth; depth -= stretch_depth) {
        (prefetchers.step(), ...);
#pragma GCC unroll 4
        for (int64_t k = 0; k < stretch_depth; ++k) add_product();
    }
#pragma GCC unroll 4
    for (; depth > 0; --depth) add_product();

    const bool plain = destination.rows >= tile_rows && destination.cols >= tile_cols && !destination.to.first.bf16 &&
                       !destination.addend.first.bf16;
    if (plain && destination.addend) {
        const float* addend = destination.addend.first.floats();
#pragma GCC unroll 12
        for (int64_t row = 0; row < tile_rows; ++row, addend += destination.addend.stride) {
            left[row] = left[row] + load(addend);
            right[row] = right[row] + load(addend + lanes);
        }
    }
    HWY_ALIGN std::array<float, tile_rows * tile_cols> sums;
    float* to = plain ? destination.to.first.floats() : sums.data();
    const int64_t stride = plain ? destination.to.stride : tile_cols;
#pragma GCC unroll 12
    for (int64_t row = 0; row < tile_rows; ++row, to += stride) {
        store(to, left[row]);
        store(to + lanes, right[row]);
    }
    if (!plain) store_tile_part(sums.data(), Destination(destination));
}

// to[row * stride + col] = from[row][col], padded with zeros to whole tiles.
inline void pack_rows(float* to, int64_t stride, Matrix from, int64_t rows, int64_t cols) {
    const int64_t padded_cols = round_up(cols, tile_cols);
    for (int64_t row = 0; row < round_up(rows, tile_rows); ++row, to += stride) {
        const int64_t count = row < rows ? cols : 0;
        for_each_span(count, [=](Span span) { store(to + span.first, from[row][span]); });
        for (int64_t col = round_up(count, lanes); col < padded_cols; col += lanes) store(to + col, splat(0));
    }
}

// Cuts `from` (depth, cols) into panels of Width columns, `panel_step` floats apart, each dense and padded with zeros.
// It may write up to a vector past a panel's end.
template <int64_t Width>
void pack_panels(float* to, int64_t panel_step, Matrix from, int64_t depth, int64_t cols) {
    constexpr int64_t batch = 8;  // rows read side by side
    for (int64_t begin = 0; begin < depth; begin += batch) {
        const int64_t end = std::min(depth, begin + batch);
        float* panel = to;
        for (int64_t first = 0; first < cols; first += Width, panel += panel_step) {
            for (int64_t k = begin; k < end; ++k) {
#pragma GCC unroll 4
                for (int64_t col = 0; col < Width; col += lanes) {
                    const Span span{first + col, std::min(cols - first - col, lanes)};
                    store(panel + k * Width + col, from[k][span]);
                }
            }
        }
    }
}

#if HWY_TARGET == HWY_SCALAR
constexpr int64_t transposed_depth = 1;

HWY_INLINE void transpose_rows(float* to, Matrix from) {
    *to = from.first.at(0);
}
#else
constexpr int64_t transposed_depth = 4;

// The first four elements of rows 0, 4, 8 and so on.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, Matrix from) {
    if constexpr (hn::MaxLanes(Tag()) == 4) {
        return from.first.bf16 ? load_bf16(tag, from.first.halves()) : hn::LoadU(tag, from.first.floats());
    } else {
        const hn::Half<Tag> half;
        return hn::Combine(tag, load_quads(half, {from[hn::MaxLanes(half)], from.stride}), load_quads(half, from));
    }
}

// Four elements of `lanes` rows become a vector in each of four rows of a panel. Interleaving works quad by quad.
HWY_INLINE void transpose_rows(float* to, Matrix from) {
    const FloatTag tag;
    const Floats row0 = load_quads(tag, from), row1 = load_quads(tag, {from[1], from.stride});
    const Floats row2 = load_quads(tag, {from[2], from.stride}), row3 = load_quads(tag, {from[3], from.stride});
    const Floats even_low = hn::InterleaveLower(tag, row0, row2), even_high = hn::InterleaveUpper(tag, row0, row2);
    const Floats odd_low = hn::InterleaveLower(tag, row1, row3), odd_high = hn::InterleaveUpper(tag, row1, row3);
    store(to, hn::InterleaveLower(tag, even_low, odd_low));
    store(to + tile_cols, hn::InterleaveUpper(tag, even_low, odd_low));
    store(to + 2 * tile_cols, hn::InterleaveLower(tag, even_high, odd_high));
    store(to + 3 * tile_cols, hn::InterleaveUpper(tag, even_high, odd_high));
}
#endif

// As pack_panels<tile_cols>(), from the transpose: `from` is (cols, depth).
inline void pack_transposed(float* to, int64_t panel_step, Matrix from, int64_t depth, int64_t cols) {
    for (int64_t col = 0; col < round_up(cols, tile_cols); col += lanes) {
        float* column = to + col / tile_cols * panel_step + col % tile_cols;
        int64_t k = 0;
        if (col + lanes <= cols) {
            const Matrix rows = {from[col], from.stride};
            for (; k + transposed_depth <= depth; k += transposed_depth) {
                transpose_rows(column + k * tile_cols, {rows.first.from(k), rows.stride});
            }
        }
        for (; k < depth; ++k) {
            for (int64_t i = 0; i < lanes; ++i) column[k * tile_cols + i] = col + i < cols ? from[col + i].at(k) : 0;
        }
    }
}

}  // namespace llmc::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
