// RUN: shardir-opt %s --pipeline="schedule=zero-bubble" --verify-sharding | filecheck %s
// RUN: shardir-opt %s --pipeline='schedule="0F0 0F1 0B0 0B1 1F0 1F1 1B0 1B1 1W1 1W0"' --verify-sharding \
// RUN:   | filecheck %s --check-prefix=WRITTEN
// RUN: not shardir-opt %s --pipeline='schedule="0F0 0B0 0F1 0B1 1F0 1F1 1B0 1B1"' 2>&1 \
// RUN:   | filecheck %s --check-prefix=STUCK

dist.mesh @m = <pp = 2, mb = 2>
func.func @linear_layer(%x: !dist.tensor<4x3xf32, @m[pp = 0], [mb, _]>, %w: !dist.tensor<3x3xf32, @m[pp = 1], [_, _]>)
    -> (!dist.tensor<3xf32, @m[pp = 0], [_]>, !dist.tensor<3x3xf32, @m[pp = 1], [_, _]>,
        !dist.tensor<3xf32, @m[pp = 1], [_]>) {
  %h = aten.sin(%x) : !dist.tensor<4x3xf32, @m[pp = 0], [mb, _]>
  %there = dist.reshard %h : !dist.tensor<4x3xf32, @m[pp = 1], [mb, _]>
  %y = aten.mm(%there, %w) : !dist.tensor<4x3xf32, @m[pp = 1], [mb, _]>

  %dy = aten.neg(%y) {origin = #dist.origin<backward>} : !dist.tensor<4x3xf32, @m[pp = 1], [mb, _]>
  %t = aten.permute(%dy) {dims = [1, 0], origin = #dist.origin<backward>} : !dist.tensor<3x4xf32, @m[pp = 1], [_, mb]>
  %dw = aten.mm(%t, %there) {origin = #dist.origin<backward>}
      : !dist.tensor<3x3xf32, @m[pp = 1], [_, _], partial<sum: mb>>
  %db = aten.sum(%dy) {dim = [0], keepdim = false, origin = #dist.origin<backward>}
      : !dist.tensor<3xf32, @m[pp = 1], [_], partial<sum: mb>>
  %dh = aten.mm(%dy, %w) {origin = #dist.origin<backward>} : !dist.tensor<4x3xf32, @m[pp = 1], [mb, _]>
  %back = dist.reshard %dh : !dist.tensor<4x3xf32, @m[pp = 0], [mb, _]>
  %first = aten.sum(%back) {dim = [0], keepdim = false, origin = #dist.origin<backward>}
      : !dist.tensor<3xf32, @m[pp = 0], [_], partial<sum: mb>>

  %0 = dist.reshard %first : !dist.tensor<3xf32, @m[pp = 0], [_]>
  %1 = dist.reshard %dw : !dist.tensor<3x3xf32, @m[pp = 1], [_, _]>
  %2 = dist.reshard %db : !dist.tensor<3xf32, @m[pp = 1], [_]>
  func.return %0, %1, %2 : !dist.tensor<3xf32, @m[pp = 0], [_]>, !dist.tensor<3x3xf32, @m[pp = 1], [_, _]>,
      !dist.tensor<3xf32, @m[pp = 1], [_]>
}
// The bias's gradient is cheap, so it stays with the input's. Nothing waits for stage 0.
// CHECK:      func.func private @stage1.backward
// CHECK-NEXT:   %dy = aten.neg
// CHECK-NEXT:   %db = aten.sum
// CHECK-NEXT:   %dh = aten.mm
// CHECK-NEXT:   func.return
// CHECK:      func.func private @stage1.weights
// CHECK-NEXT:   %t = aten.permute
// CHECK-NEXT:   %dw = aten.mm
// CHECK-NEXT:   func.return
// CHECK-NOT:  @stage0.backward
// CHECK:      func.func private @stage0.weights
// CHECK:      calls = "0F0 0F1 1F0 1B0 1F1 0W0 1B1 1W0 0W1 1W1"

// WRITTEN:    calls = "0F0 0F1 1F0 1F1 1B0 1B1 0B0 1W1 1W0 0B1"

// STUCK:      the schedule would deadlock: 0B0 waits for 1B0, while 1F1 waits for 0F1
