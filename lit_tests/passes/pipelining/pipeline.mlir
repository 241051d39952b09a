// RUN: shardir-opt %s --split-input-file --verify-diagnostics --pipeline --verify-sharding | filecheck %s
// RUN: shardir-opt %s --split-input-file --verify-diagnostics --pipeline="schedule=gpipe" | filecheck %s --check-prefix=GPIPE

dist.mesh @m = <pp = 2, mb = 3>
func.func @two_stages(%x: !dist.tensor<6xf32, @m[pp = 0], [mb]>) -> !dist.tensor<f32, @m[pp = 0], []> {
  %h = aten.sin(%x) : !dist.tensor<6xf32, @m[pp = 0], [mb]>
  %there = dist.reshard %h : !dist.tensor<6xf32, @m[pp = 1], [mb]>
  %y = aten.tanh(%there) : !dist.tensor<6xf32, @m[pp = 1], [mb]>
  %g = aten.neg(%y) {origin = #dist.origin<backward>} : !dist.tensor<6xf32, @m[pp = 1], [mb]>
  %back = dist.reshard %g : !dist.tensor<6xf32, @m[pp = 0], [mb]>
  %p = aten.sum(%back) {dim = [0], keepdim = false, origin = #dist.origin<backward>}
      : !dist.tensor<f32, @m[pp = 0], [], partial<sum: mb>>
  %total = dist.reshard %p : !dist.tensor<f32, @m[pp = 0], []>
  func.return %total : !dist.tensor<f32, @m[pp = 0], []>
}
// CHECK:      func.func private @microbatch
// CHECK-NEXT:   %h = func.call @stage0.forward(
// CHECK-NEXT:   %there = dist.reshard %h
// CHECK-NEXT:   %y = func.call @stage1.forward(%there)
// CHECK-NEXT:   %g = func.call @stage1.backward(%y)
// CHECK-NEXT:   %back = dist.reshard %g
// CHECK-NEXT:   %p = func.call @stage0.backward(%back)
// CHECK:      func.func @two_stages(%x: !dist.tensor<6xf32, @m[pp = 0], [_]>)
// CHECK-NEXT:   dist.schedule(%x) {body = @microbatch, calls = "0F0 0F1 1F0 1B0 1F1 0B0 1B1 0F2 1F2 0B1 1B2 0B2"}
// CHECK-NEXT:   func.return
// GPIPE:        calls = "0F0 0F1 1F0 0F2 1F1 1F2 1B0 0B0 1B1 0B1 1B2 0B2"

// -----

dist.mesh @m = <dp = 2, mb = 2>
func.func @inputs_are_reduced_first(%x: !dist.tensor<8xf32, @m, [dp*mb]>) -> !dist.tensor<8xf32, @m, [dp*mb]> {
  %p = aten.sum(%x) {dim = [0], keepdim = false} : !dist.tensor<f32, @m, [], partial<sum: dp*mb>>
  %count = dist.reshard %p : !dist.tensor<f32, @m, []>
  %y = aten.div(%x, %count) : !dist.tensor<8xf32, @m, [dp*mb]>
  func.return %y : !dist.tensor<8xf32, @m, [dp*mb]>
}
// CHECK:      func.func @inputs_are_reduced_first(%x: !dist.tensor<8xf32, @m, [dp]>)
// CHECK-NEXT:   %p = aten.sum(%x) {{.*}} partial<sum: dp>>
// CHECK-NEXT:   %count = dist.reshard %p
// CHECK-NEXT:   dist.schedule(%x, %count) {body = @microbatch, calls = "0F0 0F1"} : !dist.tensor<8xf32, @m, [dp]>

// -----

dist.mesh @m = <mb = 2>
dist.state @w parameter : !dist.tensor<f32, @m, []>
func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}
func.func @a_first_pass(%x: !dist.tensor<8xf32, @m, [mb]>) -> !dist.tensor<8xf32, @m, [mb]> {
  %w = dist.load @w
  %h = aten.mul(%x, %w) : !dist.tensor<8xf32, @m, [mb]>
  %p = aten.sum(%h) {dim = [0], keepdim = false} : !dist.tensor<f32, @m, [], partial<sum: mb>>
  %s = dist.reshard %p : !dist.tensor<f32, @m, []>
  %y = aten.div(%h, %s) : !dist.tensor<8xf32, @m, [mb]>
  func.return %y : !dist.tensor<8xf32, @m, [mb]>
}
// CHECK-LABEL: @first.stage0.forward
// CHECK:        aten.mul
// CHECK-NEXT:   aten.sum
// CHECK:      func.func private @stage0.forward
// CHECK:        aten.mul
// CHECK-NEXT:   aten.div
// CHECK-LABEL: @a_first_pass
// CHECK-NEXT:   %[[SUM:.*]] = dist.schedule(%x) {body = @first.microbatch, calls = "0F0 0F1"} : !dist.tensor<f32, @m, []>
// CHECK-NEXT:   dist.schedule(%x, %[[SUM]]) {body = @microbatch, calls = "0F0 0F1"}

// -----

dist.mesh @m = <mb = 2>
dist.state @w parameter : !dist.tensor<4xf32, @m, [_]>
func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}
func.func @a_layer_after_batch_statistics(%x: !dist.tensor<8x4xf32, @m, [mb, _]>) -> !dist.tensor<8x4xf32, @m, [mb, _]> {
  %w = dist.load @w
  %h = aten.mul(%x, %w) : !dist.tensor<8x4xf32, @m, [mb, _]>
  // expected-error @+1 {{microbatches would change the answer: aten.sum reduces over the batch}}
  %p = aten.sum(%h) {dim = [0], keepdim = false} : !dist.tensor<4xf32, @m, [_], partial<sum: mb>>
  %s = dist.reshard %p : !dist.tensor<4xf32, @m, [_]>
  %n = aten.div(%h, %s) : !dist.tensor<8x4xf32, @m, [mb, _]>
  %h2 = aten.mul(%n, %w) : !dist.tensor<8x4xf32, @m, [mb, _]>
  %p2 = aten.sum(%h2) {dim = [0], keepdim = false} : !dist.tensor<4xf32, @m, [_], partial<sum: mb>>
  %s2 = dist.reshard %p2 : !dist.tensor<4xf32, @m, [_]>
  %y = aten.div(%h2, %s2) : !dist.tensor<8x4xf32, @m, [mb, _]>
  func.return %y : !dist.tensor<8x4xf32, @m, [mb, _]>
}
