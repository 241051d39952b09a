// RUN: shardir-opt %s --propagate --insert-reshards --offload-state=offload=weights --overlap-copies=in_flight_bytes=64 | filecheck %s

// The second weight travels during the first product.
// CHECK:      %[[W:.+]] = dist.fetch(%w) {async = true}
// CHECK:      %h = aten.mm
// CHECK:      %[[ARRIVED:.+]] = dist.wait %[[W]]
// CHECK-NEXT: %y = aten.mm(%h, %[[ARRIVED]])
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
