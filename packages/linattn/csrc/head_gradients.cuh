// A chunk's gradients with one gate a head.
#pragma once

#include "gradient_tiles.cuh"

namespace samebits::linattn {

// `of` comes holding the undecayed terms through the states. Those also give the rest of the
// gradient of the sums of gates, beside the pairs' share.
template <typename T>
__device__ __forceinline__ void head_gradients(const Desk& desk, GateShares& of_gates,
                                               RoleGradients& of, float2 dots, float scale) {
  GradientTiles& tiles = desk.tiles;
  RowValues& rows = desk.rows;
  Operand writers;
  float common = (dots.x + dots.y) * rows.decay;
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const Block q = widened<T>(desk.q.load_transposed(b, warp()));
    const Block k = widened<T>(desk.k.load_transposed(b, warp()));
    const Block through = by_column(rows.through, b), writer = k * by_column(rows.beta, b);
    writers.block[b] = rounded<T>(writer);
    of.reader.block[b] = of.reader.block[b] * (through * scale);
    of.eraser.block[b] = of.eraser.block[b] * -through;
    of.writer.block[b] = of.writer.block[b] * by_column(rows.after, b);
    const Block written = without_last_row(writer * of.writer.block[b], desk.item.chunk, b);
#pragma unroll
    for (int i = 0; i < 8; ++i) common += written.x[i];
    const Block of_sums = fma(q, of.reader.block[b], fma(k, of.eraser.block[b], -written));
    sum_columns(of_sums, of_gates.by_states[gradient_warp()], b);
  }

  begin_products(writers, of.reader, of.eraser, of.writer);
  start_product<T, kAsIs>(of.reader, writers, tiles.of_reads, kAdd);
  start_product<T, kAsIs>(of.eraser, writers, tiles.of_erases, kAdd);
  start_product<T, kTransposed, kTransposed>(of.writer, desk.q, tiles.of_reads, kAdd);
  start_product<T, kTransposed, kTransposed>(of.writer, desk.k, tiles.of_erases, kAdd);
  commit_products();
  common = lane_sum<32>(common);
  if (lane() == 0) of_gates.common[gradient_warp()] = common;
  wait_for_products(of.reader, of.eraser, of.writer);
  sync_warpgroup();  // before any warp overwrites q and k

#pragma unroll
  for (int b = 0; b < 4; ++b) {
    const Block q = widened<T>(desk.q.load_transposed(b, warp()));
    const Block k = widened<T>(desk.k.load_transposed(b, warp()));
    const Block of_beta =
        finish_block<T, Rule::kGdn>(desk, of.block(b), b, q, k, by_column(rows.beta, b));
    sum_columns(of_beta, rows.of_beta[gradient_warp()], b);
  }
}

}  // namespace samebits::linattn
