// RUN: shardir-opt %s --split-input-file --auto-parallel --report | filecheck %s

// Each inner rank sends one row of 16 x 256 floats to each neighbour.
// CHECK-LABEL: Collectives
// CHECK-NEXT:  op axis count
// CHECK-NEXT:  halo a 1 1.05 MB 32.8 kB
// CHECK-EMPTY:
// CHECK-NEXT:  Ops that fell back to replicated
// CHECK-NEXT:  none
dist.mesh @m = <a = 4>
func.func @main(%x: !dist.tensor<1x16x256x256xf32, @m, [_, _, a, _]>, %w: tensor<16x16x3x3xf32>) -> tensor<1x16x256x256xf32> {
  %y = aten.convolution(%x, %w) {bias = none, stride = [1, 1], padding = [1, 1], dilation = [1, 1], transposed = false, output_padding = [0, 0], groups = 1} : tensor<1x16x256x256xf32>
  func.return %y : tensor<1x16x256x256xf32>
}

// -----

// Ranks' windows would differ here, so the op runs on the whole, and the report says so.
// CHECK-LABEL: Collectives
// CHECK:       Ops that fell back to replicated
// CHECK-NEXT:  op count
// CHECK-NEXT:  aten._adaptive_avg_pool2d 1 {{.*}}an operand is gathered over a
dist.mesh @m = <a = 4>
func.func @main(%x: !dist.tensor<1x1x256x256xf32, @m, [_, _, a, _]>) -> tensor<1x1x7x7xf32> {
  %y = aten._adaptive_avg_pool2d(%x) {output_size = [7, 7]} : tensor<1x1x7x7xf32>
  %z = aten.sin(%y) : tensor<1x1x7x7xf32>
  func.return %z : tensor<1x1x7x7xf32>
}
