// RUN: shardir-opt %s -p 'propagate,insert-reshards,offload-state{offload=weights}' | filecheck %s

// A parameter is fetched in each phase that reads it, and its new value is sent back.
// CHECK:      dist.state @v parameter {{.*}}host = true
// CHECK-LABEL: func.func @step
// CHECK:      %[[V:.+]] = dist.fetch(%v)
// CHECK-NEXT: %h = aten.mm(%x, %[[V]])
// CHECK-NEXT: %[[W:.+]] = dist.fetch(%w)
// CHECK-NEXT: %y = aten.mm(%h, %[[W]])
// CHECK-NEXT: %[[AGAIN:.+]] = dist.fetch(%v)
// CHECK-NEXT: %new = aten.neg(%[[AGAIN]])
// CHECK-NEXT: %[[SENT:.+]] = dist.offload(%new)
// CHECK-NEXT: dist.store %[[SENT]] to @v
dist.mesh @m = <dp = 2>
dist.state @v parameter : tensor<4x4xf32>
dist.state @w parameter : tensor<4x4xf32>

func.func @startup() {
  %v = dist.given @v
  dist.persist %v as @v
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}

func.func @step(%x: !dist.tensor<8x4xf32, @m, [dp, _]>) -> tensor<8x4xf32> {
  %v = dist.load @v
  %w = dist.load @w
  %h = aten.mm(%x, %v) : tensor<8x4xf32>
  %y = aten.mm(%h, %w) : tensor<8x4xf32>
  %new = aten.neg(%v) {origin = #dist.origin<update>} : tensor<4x4xf32>
  dist.store %new to @v
  func.return %y : tensor<8x4xf32>
}
