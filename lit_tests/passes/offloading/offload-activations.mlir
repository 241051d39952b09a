// RUN: shardir-opt %s -p 'propagate,insert-reshards,offload-activations{offload=activations}' | filecheck %s

// What the backward pass reads leaves at once, and its view is taken again of the copy that returns.
// CHECK:      %h = aten.mm(%x, %w)
// CHECK-NEXT: %[[KEPT:.+]] = dist.offload(%h)
// CHECK-NEXT: %y = aten.mm(%h, %w)
// CHECK-NOT:  dist.offload
// CHECK:      %dy = aten.neg(%x)
// CHECK-NEXT: %[[BACK:.+]] = dist.fetch(%[[KEPT]])
// CHECK-NEXT: %[[VIEW:.+]] = aten.permute(%[[BACK]])
// CHECK-NEXT: %dw = aten.mm(%[[VIEW]], %dy)
dist.mesh @m = <dp = 2>
func.func @step(%x: !dist.tensor<8x4xf32, @m, [dp, _]>, %w: tensor<4x4xf32>) -> (tensor<8x4xf32>, tensor<4x4xf32>) {
  %h = aten.mm(%x, %w) : tensor<8x4xf32>
  %t = aten.permute(%h) {dims = [1, 0]} : tensor<4x8xf32>
  %y = aten.mm(%h, %w) : tensor<8x4xf32>
  %z = aten.exp(%y) : tensor<8x4xf32>
  %dy = aten.neg(%x) {origin = #dist.origin<backward>} : tensor<8x4xf32>
  %dw = aten.mm(%t, %dy) {origin = #dist.origin<backward>} : tensor<4x4xf32>
  func.return %z, %dw : tensor<8x4xf32>, tensor<4x4xf32>
}
