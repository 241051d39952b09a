// RUN: shardir-opt %s --split-input-file --propagate --insert-reshards --tile=tiles=4 --verify-sharding | filecheck %s

// Forward and backward share a loop. The input's gradient is joined, and the loss and the weight's gradient are summed.
// CHECK-LABEL: func.func @one_loop_for_both_passes
// CHECK-NOT:   aten.mm
// CHECK:       dist.tiles(%x, %w, %xt, %wt) {body = @tile0, count = 4, rows = 40, tile = 10, cut = {{\[}}[0, 2], [], [1, 2], []], joined = {{\[}}[], [], [0, 2]]
// CHECK:       func.func private @tile0(%x: !dist.tensor<20x2xf32, @m, [dp, _]>,
// CHECK-NEXT:  %y = aten.mm(%x, %w) : !dist.tensor<20x32xf32, @m, [dp, _]>
dist.mesh @m = <dp = 2>
func.func @one_loop_for_both_passes(%x: !dist.tensor<80x2xf32, @m, [dp, _]>, %w: !dist.tensor<2x32xf32, @m, [_, _]>)
    -> (tensor<f32>, tensor<2x32xf32>, tensor<80x2xf32>) {
  %y = aten.mm(%x, %w) : tensor<80x32xf32>
  %e = aten.exp(%y) : tensor<80x32xf32>
  %loss = aten.sum(%e) {dim = [0, 1], keepdim = false} : tensor<f32>
  %xt = aten.permute(%x) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<2x80xf32>
  %wt = aten.permute(%w) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<32x2xf32>
  %dw = aten.mm(%xt, %e) {origin = #dist.origin<backward>} : tensor<2x32xf32>
  %dx = aten.mm(%e, %wt) {origin = #dist.origin<backward>} : tensor<80x2xf32>
  func.return %loss, %dw, %dx : tensor<f32>, tensor<2x32xf32>, tensor<80x2xf32>
}

// -----

// The gradient needs the sum over all rows, so a second loop computes the wide values again.
// CHECK-LABEL: func.func @a_second_loop_recomputes
// CHECK:       %total = dist.tiles(%x, %w) {body = @tile0,
// CHECK:       %dx = dist.tiles({{.*}}%total{{.*}}) {body = @tile1,{{.*}}backward
// CHECK:       func.func private @tile1
// CHECK-NEXT:  aten.mm
// CHECK-NEXT:  aten.exp
// CHECK-NEXT:  aten.div
dist.mesh @m = <dp = 1>
func.func @a_second_loop_recomputes(%x: tensor<16x2xf32>, %w: tensor<2x32xf32>, %wt: tensor<32x2xf32>) -> tensor<16x2xf32> {
  %y = aten.mm(%x, %w) : tensor<16x32xf32>
  %e = aten.exp(%y) : tensor<16x32xf32>
  %total = aten.sum(%e) {dim = [0, 1], keepdim = false} : tensor<f32>
  %dy = aten.div(%e, %total) {origin = #dist.origin<backward>} : tensor<16x32xf32>
  %dx = aten.mm(%dy, %wt) {origin = #dist.origin<backward>} : tensor<16x2xf32>
  func.return %dx : tensor<16x2xf32>
}

// -----

// The statistics of a split softmax are reduced inside the loop. The last tile is shorter, and has its own function.
// CHECK-LABEL: func.func @split_columns_and_uneven_rows
// CHECK:       dist.tiles(%x, %w) {body = @tile0, last = @tile0.last, count = 4, rows = 41, tile = 11,
// CHECK:       func.func private @tile0(%x: !dist.tensor<11x2xf32
// CHECK:       dist.reshard {{.*}} : !dist.tensor<11x1xf32, @m, [_, _]>
// CHECK:       func.func private @tile0.last(%x: !dist.tensor<8x2xf32
dist.mesh @m = <tp = 2>
func.func @split_columns_and_uneven_rows(%x: !dist.tensor<41x2xf32, @m, [_, _]>, %w: !dist.tensor<2x32xf32, @m, [_, tp]>) -> tensor<41xf32> {
  %y = aten.mm(%x, %w) : tensor<41x32xf32>
  %p = aten._softmax(%y) {dim = 1, half_to_float = false} : tensor<41x32xf32>
  %top = aten.amax(%p) {dim = [1], keepdim = false} : tensor<41xf32>
  func.return %top : tensor<41xf32>
}

// -----

// CHECK-LABEL: func.func @a_slice_moves_before_the_product
// CHECK:       aten.slice({{.*}}) {dim = 1, start = 0, end = 40, step = 1} : !dist.tensor<1x40x1x2xf32
// CHECK:       dist.tiles({{.*}}) {body = @tile0, count = 4, rows = 40, tile = 10,
dist.mesh @m = <dp = 1>
func.func @a_slice_moves_before_the_product(%x: tensor<41x2xf32>, %w: tensor<2x32xf32>) -> tensor<40xf32> {
  %y = aten.mm(%x, %w) : tensor<41x32xf32>
  %shifted = aten.slice(%y) {dim = 0, start = 0, end = 40, step = 1} : tensor<40x32xf32>
  %top = aten.amax(%shifted) {dim = [1], keepdim = false} : tensor<40xf32>
  func.return %top : tensor<40xf32>
}

// -----

// CHECK-LABEL: func.func @mixed_or_returned_rows_stay_whole
// CHECK-NOT:   dist.tiles
dist.mesh @m = <dp = 1>
func.func @mixed_or_returned_rows_stay_whole(%x: tensor<16x2xf32>, %w: tensor<2x32xf32>) -> (tensor<f32>, tensor<16x32xf32>) {
  %y = aten.mm(%x, %w) : tensor<16x32xf32>
  %top = aten.amax(%y) {dim = [0, 1], keepdim = false} : tensor<f32>
  %returned = aten.mm(%x, %w) : tensor<16x32xf32>
  func.return %top, %returned : tensor<f32>, tensor<16x32xf32>
}
