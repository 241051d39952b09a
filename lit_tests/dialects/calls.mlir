// RUN: shardir-opt %s --split-input-file --auto-parallel | filecheck %s

// A call yields its outputs with no sum pending, and the gradient of each comes back split as it is.
dist.mesh @m = <dp = 2>
func.func @step(%x: !dist.tensor<8x4xf32, @m, [dp, _]>) -> tensor<8x4xf32> {
  %y = aten.tanh(%x) : tensor<8x4xf32>
  %loss = aten.sum(%y) {dim = [0, 1]} : tensor<f32>
  dist.yield(%loss, %y)
  %seed = dist.seed(%y) {index = 0} : tensor<8x4xf32>
  %gradient = aten.mul(%seed, %y) : tensor<8x4xf32>
  func.return %gradient : tensor<8x4xf32>
}
// CHECK:      dist.all_reduce
// CHECK:      dist.yield(
// CHECK-NEXT: %seed = dist.seed(%y) {index = 0} : !dist.tensor<8x4xf32, @m, [dp, _]>
