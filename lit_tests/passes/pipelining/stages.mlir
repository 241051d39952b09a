// RUN: shardir-opt %s --propagate --stages="stages=second" | filecheck %s
// RUN: shardir-opt %s --propagate --stages | filecheck %s
// RUN: not shardir-opt %s --propagate --stages="stages=secnd" 2>&1 | filecheck %s --check-prefix=UNKNOWN
// RUN: not shardir-opt %s --propagate --stages="stages=first" 2>&1 | filecheck %s --check-prefix=EMPTY

dist.mesh @m = <pp = 2>
dist.state @u parameter : tensor<4xf32>
dist.state @v parameter : tensor<4xf32>
func.func @startup() {
  %one = aten.full() {fill_value = 1} : tensor<4xf32>
  dist.persist %one as @u
  dist.persist %one as @v
  func.return
}
func.func @step(%x: tensor<4xf32>, %lr: f64) -> tensor<f32> {
  %u = dist.load @u
  %v = dist.load @v
  %table = aten.cos(%x) {origin = #dist.origin<forward>} : tensor<4xf32>
  %h = aten.mul(%table, %u) {origin = #dist.origin<forward "first">} : tensor<4xf32>
  %t = aten.add(%h, %table) {origin = #dist.origin<forward "second">} : tensor<4xf32>
  %y = aten.mul(%t, %v) {origin = #dist.origin<forward "second">} : tensor<4xf32>
  %dv = aten.mul(%y, %t) {origin = #dist.origin<backward "second">} : tensor<4xf32>
  %dh = aten.mul(%y, %v) {origin = #dist.origin<backward "second">} : tensor<4xf32>
  %du = aten.mul(%dh, %table) {origin = #dist.origin<backward "first">} : tensor<4xf32>
  %su = aten.square_sum(%du) {origin = #dist.origin<update>} : tensor<f32>
  %sv = aten.square_sum(%dv) {origin = #dist.origin<update>} : tensor<f32>
  %both = aten.add(%su, %sv) {origin = #dist.origin<update>} : tensor<f32>
  %norm = aten.sqrt(%both) {origin = #dist.origin<update>} : tensor<f32>
  %next = optim.sgd(%v, %dv, %lr, %norm) {origin = #dist.origin<update>} : tensor<4xf32>
  dist.store %next to @v
  func.return %norm : tensor<f32>
}

// CHECK:      dist.state @u parameter : !dist.tensor<4xf32, @m[pp = 0], [_]>
// CHECK-NEXT: dist.state @v parameter : !dist.tensor<4xf32, @m[pp = 1], [_]>

// What depends on the inputs alone is computed on both stages.
// CHECK:      [[TABLE:%.*]] = aten.cos(%x) {{.*}} @m[pp = 1]
// CHECK-NEXT: %table = aten.cos(%x) {{.*}} @m[pp = 0]
// CHECK-NEXT: %h = aten.mul(%table, %u) {{.*}} @m[pp = 0]
// CHECK-NEXT: %t = aten.add(%h, [[TABLE]]) {{.*}} @m[pp = 1]
// CHECK:      %dh = {{.*}} @m[pp = 1]
// CHECK-NEXT: %du = {{.*}} @m[pp = 0]

// Each stage adds its part of the norm, and each update stays with its state.
// CHECK:      %both = {{.*}} !dist.tensor<f32, @m, [], partial<sum: pp>>
// CHECK-NEXT: %norm = {{.*}} !dist.tensor<f32, @m, []>
// CHECK-NEXT: %next = optim.sgd{{.*}} @m[pp = 1]

// UNKNOWN: stages names 'secnd', which is no module that the step runs; did you mean 'second'?
// EMPTY: stage 0 would be empty
