// Causal attention in square blocks of queries and keys, with a running softmax: no buffer grows with the length.
#if defined(LLMC_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LLMC_CPU_ATTENTION_INL_H
#undef LLMC_CPU_ATTENTION_INL_H
#else
#define LLMC_CPU_ATTENTION_INL_H
#endif

#include <cmath>

#include "llmc/backend/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace llmc::HWY_NAMESPACE {

constexpr int64_t attention_block = AttentionScratch::block;
constexpr int64_t head_stride = AttentionScratch::head_stride;
static_assert(attention_block % narrow_tile.rows == 0 && attention_block % narrow_tile.cols == 0);

// Up to attention_block tokens. Blocks count from the start of their sequence, so its neighbours cannot affect it.
struct TokenBlock {
    int64_t sequence_begin = 0, sequence_end = 0;
    int64_t begin = 0;

    int64_t size() const { return std::min(attention_block, sequence_end - begin); }
    TokenBlock at(int64_t token) const { return {sequence_begin, sequence_end, token}; }
};

// Calls body(block), in order, for the blocks that begin in the given window of attention_block tokens. Windows share
// out the work without a list of the blocks.
template <class Body>
void for_each_block_in(const Attention& op, int64_t window, const Body& body) {
    const int64_t end = std::min(op.q.rows, (window + 1) * attention_block);
    for (int64_t token = window * attention_block; token < end;) {
        TokenBlock block;
        if (const Tensor& starts = op.sequences.starts) {
            const int32_t* next = std::upper_bound(starts.row<int32_t>(), starts.row<int32_t>() + starts.size(), token);
            block = {next[-1], next[0]};
        } else {
            const int64_t begin = token - token % op.sequences.length;
            block = {begin, begin + op.sequences.length};
        }
        block.begin = block.sequence_begin + round_up(token - block.sequence_begin, attention_block);
        if (block.begin < std::min(end, block.sequence_end)) body(block);
        token = block.sequence_end;
    }
}

inline Matrix head_of(const Tensor& tensor, const Attention& op, int64_t head, const TokenBlock& block) {
    return matrix_of(tensor).from(block.begin, head * op.head_dim);
}

inline void pack_head(float* to, const Tensor& tensor, const Attention& op, int64_t head, const TokenBlock& block) {
    pack_rows<narrow_tile>(to, head_stride, head_of(tensor, op, head, block), block.size(), op.head_dim);
}

inline void pack_head_transposed(float* to, const Tensor& tensor, const Attention& op, int64_t head,
                                 const TokenBlock& block) {
    pack_transposed<narrow_tile.cols>(to, op.head_dim * narrow_tile.cols, head_of(tensor, op, head, block), op.head_dim,
                                      block.size());
}

// For a later pack_head(), during one product of blocks. A head's rows are too far apart for the hardware's prefetcher.
inline Prefetcher prefetch_head(const Tensor& tensor, const Attention& op, int64_t head, const TokenBlock& block) {
    constexpr int64_t tiles = attention_block / narrow_tile.rows * (64 / narrow_tile.cols);
    return {head_of(tensor, op, head, block), std::max<int64_t>(block.size(), 0), op.head_dim, tiles};
}

// The part of a block of scores that the causal mask leaves. Tiles outside it are skipped.
enum class Triangle : uint8_t { none, lower, upper };

// scores[i][j] = the dot product of left[i] and right[j], from pack_head() and pack_head_transposed().
inline HWY_NOINLINE void multiply_heads(float* scores, const float* left, const float* right, int64_t rows,
                                        int64_t cols, int64_t head_dim, Triangle triangle, Prefetcher next) {
    for (int64_t row = 0; row < rows; row += narrow_tile.rows) {
        const int64_t begin = triangle == Triangle::upper ? row - row % narrow_tile.cols : 0;
        const int64_t end = triangle == Triangle::lower ? std::min(cols, row + narrow_tile.rows) : cols;
        for (int64_t col = begin; col < end; col += narrow_tile.cols) {
            next.step();
            const Matrix to = matrix_of(scores + row * attention_block + col, attention_block);
            multiply_tile<narrow_tile, head_stride, 1>(left + row * head_stride, right + col * head_dim,
                                                       narrow_tile.cols, head_dim,
                                                       {to, {}, narrow_tile.rows, narrow_tile.cols});
        }
    }
}

// destination = weights x heads, with the block of weights transposed or not. `triangle` is that of the factor.
template <bool Transposed>
HWY_NOINLINE void weigh_heads(const Destination destination, const float* weights, const float* heads, int64_t depth,
                              Triangle triangle, Prefetcher next = {}) {
    constexpr int64_t row_step = Transposed ? 1 : attention_block;
    constexpr int64_t depth_step = Transposed ? attention_block : 1;
    for (int64_t row = 0; row < destination.rows; row += narrow_tile.rows) {
        const int64_t begin = triangle == Triangle::upper ? row : 0;
        const int64_t end = triangle == Triangle::lower ? std::min(depth, row + narrow_tile.rows) : depth;
        for (int64_t col = 0; col < destination.cols; col += narrow_tile.cols) {
            next.step();
            multiply_tile<narrow_tile, row_step, depth_step>(weights + row * row_step + begin * depth_step,
                                                             heads + begin * head_stride + col, head_stride,
                                                             end - begin, destination.from(row, col));
        }
    }
}

// Sums in a thread's scratch, in whole tiles. The first contribution overwrites them.
inline Destination head_sums(float* sums, int64_t rows, int64_t head_dim, bool first) {
    const Matrix matrix = matrix_of(sums, head_stride);
    return {matrix, first ? Matrix{} : matrix, round_up(rows, narrow_tile.rows), round_up(head_dim, narrow_tile.cols)};
}

inline void scale_row(Row to, const float* from, int64_t count, float scale) {
    for_each_span(count, [=](Span span) { to.set(span, load(from + span.first) * splat(scale)); });
}

inline float attention_scale(const Attention& op) {
    return 1 / std::sqrt(static_cast<float>(op.head_dim));
}

// The softmax of a block of queries over the keys so far. Scores are (keys, queries): a query keeps to one lane.
struct RunningSoftmax {
    std::array<float, attention_block> largest{}, sum{};
    std::array<float, attention_block> correction{};  // for what was summed under the previous maximum

    // Turns the scores into weights, not yet divided by their sum.
    void absorb(float* scores, int64_t keys, int64_t queries, float scale) {
        for (int64_t query = 0; query < queries; query += lanes) {
            float* column = scores + query;
            const Floats before = load(&largest[query]);
            Floats maximum = splat(minus_infinity);
            for (int64_t key = 0; key < keys; ++key) maximum = hn::Max(maximum, load(column + key * attention_block));
            maximum = hn::Max(before, maximum * splat(scale));
            Floats added = splat(0);
            for (int64_t key = 0; key < keys; ++key) {
                const Floats weight =
                    exponential(hn::MulSub(load(column + key * attention_block), splat(scale), maximum));
                store(column + key * attention_block, weight);
                added = added + weight;
            }
            const Floats factor = exponential(before - maximum);
            store(&largest[query], maximum);
            store(&correction[query], factor);
            store(&sum[query], hn::MulAdd(load(&sum[query]), factor, added));
        }
    }
};

inline void attend(const Attention& op, int64_t head, const TokenBlock& queries, float* scratch) {
    float* q = scratch;
    float* k = q + AttentionScratch::head_block;
    float* v = k + AttentionScratch::head_block;
    float* sums = v + AttentionScratch::head_block;
    float* scores = sums + AttentionScratch::head_block;
    const int64_t key_head = head / (op.q.cols / op.k.cols);
    const int64_t count = queries.size();

    pack_head_transposed(q, op.q, op, head, queries);
    RunningSoftmax softmax;
    softmax.largest.fill(minus_infinity);
    for (int64_t token = queries.sequence_begin; token <= queries.begin; token += attention_block) {
        const TokenBlock keys = queries.at(token);
        const bool first = token == queries.sequence_begin;
        const bool diagonal = token == queries.begin;
        pack_head(k, op.k, op, key_head, keys);
        multiply_heads(scores, k, q, keys.size(), count, op.head_dim, diagonal ? Triangle::upper : Triangle::none,
                       prefetch_head(op.v, op, key_head, keys));
        for (int64_t key = 0; diagonal && key < count; ++key) {
            std::fill_n(scores + key * attention_block, key, minus_infinity);
        }
        softmax.absorb(scores, keys.size(), count, attention_scale(op));
        for (int64_t query = 0; !first && query < count; ++query) {
            float* row = sums + query * head_stride;
            scale_row(matrix_of(row, 0).first, row, round_up(op.head_dim, lanes), softmax.correction[query]);
        }
        pack_head(v, op.v, op, key_head, keys);
        weigh_heads<true>(head_sums(sums, count, op.head_dim, first), scores, v, keys.size(),
                          diagonal ? Triangle::lower : Triangle::none,
                          prefetch_head(op.k, op, key_head, keys.at(token + attention_block)));
    }

    const Matrix out = head_of(op.out, op, head, queries);
    float* log_sums = op.stats.row<float>() + queries.begin * (op.q.cols / op.head_dim) + head;
    for (int64_t query = 0; query < count; ++query) {
        scale_row(out[query], sums + query * head_stride, op.head_dim, 1 / softmax.sum[query]);
        log_sums[query * (op.q.cols / op.head_dim)] = softmax.largest[query] + std::log(softmax.sum[query]);
    }
}

inline void run(const Attention& op, const KernelContext& context) {
    const int64_t windows = ceil_div(op.q.rows, attention_block);
    context.pool.for_each(windows * (op.q.cols / op.head_dim), [&](int64_t task, int thread) {
        // A head's late queries have the most keys: they go first, and the short tasks even out the end.
        for_each_block_in(op, windows - 1 - task % windows, [&](const TokenBlock& queries) {
            attend(op, task / windows, queries, context.scratch + thread * AttentionScratch::floats);
        });
    });
}

}  // namespace llmc::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
