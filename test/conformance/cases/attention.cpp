#include <numeric>

#include "test/conformance/cases/cases.h"

namespace llmc::conformance {
namespace {

// Causal softmax attention and its gradients, one query at a time.
struct AttentionReference {
    Matrix q, k, v, d_out;
    int64_t head_dim;
    Matrix out = Matrix::zeros(q.rows, q.cols);
    Matrix stats = Matrix::zeros(q.rows, q.cols / head_dim);
    Matrix d_q = out;
    Matrix d_k = Matrix::zeros(k.rows, k.cols);
    Matrix d_v = d_k;

    void attend(int64_t first_key, int64_t query, int64_t head) {
        const int64_t q_col = head * head_dim;
        const int64_t k_col = head / (q.cols / k.cols) * head_dim;
        const double scale = 1 / std::sqrt(static_cast<double>(head_dim));
        const auto dot = [&](const Matrix& by_query, const Matrix& by_key, int64_t key) {
            const double* a = &by_query.values[query * by_query.cols + q_col];
            return std::inner_product(a, a + head_dim, &by_key.values[key * by_key.cols + k_col], 0.0);
        };
        std::vector<double> p;
        for (int64_t key = first_key; key <= query; ++key) p.push_back(std::exp(scale * dot(q, k, key)));
        const double total = std::accumulate(p.begin(), p.end(), 0.0);
        stats(query, head) = std::log(total);
        double mean_d_p = 0;
        for (int64_t key = first_key; key <= query; ++key) {
            p[key - first_key] /= total;
            mean_d_p += p[key - first_key] * dot(d_out, v, key);
        }
        for (int64_t key = first_key; key <= query; ++key) {
            const double weight = p[key - first_key];
            const double d_score = scale * weight * (dot(d_out, v, key) - mean_d_p);
            for (int64_t d = 0; d < head_dim; ++d) {
                out(query, q_col + d) += weight * v(key, k_col + d);
                d_v(key, k_col + d) += weight * d_out(query, q_col + d);
                d_q(query, q_col + d) += d_score * k(key, k_col + d);
                d_k(key, k_col + d) += d_score * q(query, q_col + d);
            }
        }
    }
};

Matrix sorted(Matrix matrix) {
    for (const double value : matrix.values) check(!std::isnan(value), "no statistic is NaN");
    std::sort(matrix.values.begin(), matrix.values.end());
    return matrix;
}

void verify(Rig& rig, const AttentionBackward& op, const std::vector<int32_t>& lengths) {
    const Attention& forward = op.forward;
    AttentionReference reference{rig.read(forward.q), rig.read(forward.k), rig.read(forward.v), rig.read(op.d_out),
                                 forward.head_dim};
    int64_t start = 0;
    for (const int32_t length : lengths) {
        for (int64_t query = start; query < start + length; ++query) {
            for (int64_t head = 0; head < reference.stats.cols; ++head) reference.attend(start, query, head);
        }
        start += length;
    }
    // Flash attention in bf16 rounds the probabilities and the scores' gradients between its products, and its backward
    // pass reads the rounded output.
    const bool rounds = forward.q.dtype == bf16;
    const Tolerance of_output{1e-5, rounds ? 0x1p-8 : 1e-5};
    const Tolerance of_gradient{1e-5, rounds ? 0x1p-6 : 2e-5, 1e-5};

    rig.run(forward);
    rig.expect("out", forward.out, reference.out, of_output);
    expect_close("the sorted stats", sorted(rig.read(forward.stats)), sorted(reference.stats), f32, {1e-5, 0, 1e-5});
    rig.run(op);
    rig.expect("d_q", op.d_q, reference.d_q, of_gradient);
    rig.expect("d_k", op.d_k, reference.d_k, of_gradient);
    rig.expect("d_v", op.d_v, reference.d_v, of_gradient);
}

enum class Arrangement : uint8_t {
    separate,  // dense q, k and v
    fused,     // side by side in one tensor, as one matmul writes them
    packed,    // separate, with documents
    far_rows,
};

struct AttentionShape {
    const char* name;
    int64_t heads, key_heads, head_dim;
    std::vector<int32_t> lengths;
    Arrangement arrangement = Arrangement::separate;
    double spread = 1.5;  // of q and k
    bool deterministic = false;
};

std::vector<AttentionShape> attention_shapes() {
    using enum Arrangement;
    return {
        {"one_token", 1, 1, 8, {1}},
        {"gpt2_heads", 2, 2, 64, {67, 67}, fused},
        {"nine_over_three_heads", 9, 3, 16, {34, 34}, fused},
        {"one_key_head", 4, 1, 32, {128}},
        {"llama3_heads", 4, 1, 128, {70}},
        {"largest_head", 2, 1, 256, {42}},
        {"head_of_80", 1, 1, 80, {66, 66}},
        {"head_of_6", 3, 1, 6, {35, 35}, fused},
        {"head_of_13", 2, 2, 13, {66}},
        {"head_of_100", 2, 1, 100, {37}},
        {"head_of_250", 1, 1, 250, {35}},
        {"long", 1, 1, 8, {532}},
        {"whole_blocks", 1, 1, 72, {200}},
        {"sharp", 2, 1, 16, {130}, separate, 8},
        {"deterministic", 4, 2, 64, {66}, fused, 1.5, true},
        {"documents", 4, 2, 32, {1, 70, 2, 1, 54, 64, 17}, packed},
        {"one_document", 2, 1, 64, {77}, packed},
        {"tiny_documents", 2, 2, 8, std::vector<int32_t>(50, 3), packed},
        {"documents_with_head_of_10", 4, 2, 10, {63, 1, 130, 5}, packed},
        {"deterministic_documents", 4, 2, 64, {30, 35, 1, 70}, packed, 1.5, true},
        {"deterministic_documents_with_head_of_128", 2, 1, 128, {5, 67}, packed, 1.5, true},
        {"far_rows", 4, 2, 16, {3}, far_rows},
    };
}

// Q, K and V, or their gradients, all blank.
std::array<Tensor, 3> arrange(Rig& rig, DType dtype, const AttentionShape& shape, int64_t tokens) {
    const int64_t q_cols = shape.heads * shape.head_dim;
    const int64_t k_cols = shape.key_heads * shape.head_dim;
    if (shape.arrangement == Arrangement::separate || shape.arrangement == Arrangement::packed) {
        return {rig.blank(dtype, tokens, q_cols), rig.blank(dtype, tokens, k_cols), rig.blank(dtype, tokens, k_cols)};
    }
    const Tensor all =
        rig.blank(dtype, tokens, q_cols + 2 * k_cols, {shape.arrangement == Arrangement::far_rows ? far_stride : 0});
    return {all.col_range(0, q_cols), all.col_range(q_cols, k_cols), all.col_range(q_cols + k_cols, k_cols)};
}

AttentionBackward make_attention(Rig& rig, DType dtype, const AttentionShape& shape) {
    const int64_t tokens = std::accumulate(shape.lengths.begin(), shape.lengths.end(), 0);
    const int64_t longest = *std::max_element(shape.lengths.begin(), shape.lengths.end());
    const auto [q, k, v] = arrange(rig, dtype, shape, tokens);
    const auto [d_q, d_k, d_v] = arrange(rig, dtype, shape, tokens);
    rig.randomize(q, {shape.spread});
    rig.randomize(k, {shape.spread});
    rig.randomize(v);
    const Sequences sequences = shape.arrangement == Arrangement::packed
                                    ? rig.documents(shape.lengths, longest + longest / 8)
                                    : Sequences{longest};
    return {
        d_q,
        d_k,
        d_v,
        rig.random(dtype, tokens, q.cols),
        {rig.blank(dtype, tokens, q.cols), rig.blank(f32, tokens, shape.heads), q, k, v, shape.head_dim, sequences}};
}

// Sampling relies on this: a token's output does not change, by a bit, with the tokens after it.
void ignores_the_future(Rig& rig, DType dtype) {
    const Attention op = make_attention(rig, dtype, {"", 2, 1, 16, {40, 40}}).forward;
    rig.run(op);
    const Matrix before = rig.read(op.out.row_range(0, 25));
    for (const Tensor& tensor : {op.q, op.k, op.v}) rig.randomize(tensor.row_range(25, 55));
    rig.run(op);
    rig.expect("out", op.out.row_range(0, 25), before, {0, 0});
}

}  // namespace

void add_attention_cases(Cases& cases) {
    for (const DType dtype : working_dtypes) {
        cases.push_back(
            {Attention::name, dtype, "ignores_the_future", [=](Rig& rig) { ignores_the_future(rig, dtype); }});
        for (const AttentionShape& shape : attention_shapes()) {
            cases.push_back({AttentionBackward::name, dtype, fmt::format("after_forward_{}", shape.name),
                             [=](Rig& rig) { verify(rig, make_attention(rig, dtype, shape), shape.lengths); },
                             shape.deterministic});
        }
    }
}

}  // namespace llmc::conformance
