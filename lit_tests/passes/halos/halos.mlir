// RUN: shardir-opt %s --split-input-file --auto-parallel | filecheck %s

// CHECK-LABEL: @a_convolution_runs_on_windows
// CHECK:       dist.halo(%x) {dim = 2, runs = {{\[}}[-1, 0, 1, 0], [0, 0, 16, 1]], stride = 8{{.*}} : !dist.tensor<1x2x20xf32, @m, [_, _, a]>
// CHECK:       aten.map({{.*}}) {map.op = "convolution", {{.*}}padding = [0]{{.*}} : !dist.tensor<2x1x4x8xf32, @m, [a, _, _, _]>
// CHECK-NOT:   dist.{{halo|all}}
// CHECK:       func.return {{.*}} : !dist.tensor<1x4x16xf32, @m, [_, _, a]>
dist.mesh @m = <a = 2>
func.func @a_convolution_runs_on_windows(%x: !dist.tensor<1x2x16xf32, @m, [_, _, a]>, %w: tensor<4x2x3xf32>) -> tensor<1x4x16xf32> {
  %y = aten.convolution(%x, %w) {bias = none, stride = [1], padding = [1], dilation = [1], transposed = false, output_padding = [0], groups = 1} : tensor<1x4x16xf32>
  func.return %y : tensor<1x4x16xf32>
}

// -----

// CHECK-LABEL: @a_pooling_within_shards_sends_nothing
// CHECK-NOT:   dist.{{halo|all}}
// CHECK:       func.return {{.*}} : !dist.tensor<1x8x4xf32, @m, [_, a, _]>
dist.mesh @m = <a = 2>
func.func @a_pooling_within_shards_sends_nothing(%x: !dist.tensor<1x16x8xf32, @m, [_, a, _]>) -> tensor<1x8x4xf32> {
  %y = aten.avg_pool2d(%x) {kernel_size = [2, 2]} : tensor<1x8x4xf32>
  func.return %y : tensor<1x8x4xf32>
}

// -----

// CHECK-LABEL: @the_gradient_of_a_padding_sums
// CHECK-NEXT:  dist.halo_sum(%dy) {dim = 1, runs = {{\[}}[0, 2, 2, -1], [0, 0, 32, 1]]} : !dist.tensor<1x32xf32, @m, [_, a]>
dist.mesh @m = <a = 2>
func.func @the_gradient_of_a_padding_sums(%dy: !dist.tensor<1x34xf32, @m, [_, a]>, %x: !dist.tensor<1x32xf32, @m, [_, a]>) -> tensor<1x32xf32> {
  %dx = aten.reflection_pad1d_backward(%dy, %x) {padding = [2, 0]} : tensor<1x32xf32>
  func.return %dx : tensor<1x32xf32>
}

// -----

// CHECK-LABEL: @a_result_that_is_wanted_whole_takes_only_the_gather
// CHECK-NEXT:  dist.all_gather
// CHECK-NEXT:  aten.roll
dist.mesh @m = <a = 2>
!whole = !dist.tensor<16xf32, @m, [_]>
func.func @a_result_that_is_wanted_whole_takes_only_the_gather(%x: !dist.tensor<16xf32, @m, [a]>) -> !whole {
  %y = aten.roll(%x) {shifts = [1], dims = [0]} : tensor<16xf32>
  %z = dist.reshard %y : !whole
  func.return %z : !whole
}
