// RUN: shardir-opt %s --split-input-file --verify-diagnostics --propagate --stages | filecheck %s

// A weight that two stages use lies on the first, with its optimizer state and its update.
// CHECK:       dist.state @tied parameter {{.*}} @m[pp = 0]
// CHECK-NEXT:  dist.state @tied.momentum_buffer {{.*}} @m[pp = 0]
// CHECK-LABEL: @tied_weights
// CHECK:       %y = {{.*}} @m[pp = 1]
// CHECK:       optim.sgd{{.*}} @m[pp = 0]
builtin.module attributes {shardir.stages = ["head"]} {
  dist.mesh @m = <pp = 2>
  dist.state @tied parameter : tensor<4xf32>
  dist.state @tied.momentum_buffer moment of @tied : tensor<4xf32>
  func.func @startup() {
    %zeros = aten.full() {fill_value = 0} : tensor<4xf32>
    dist.persist %zeros as @tied
    dist.persist %zeros as @tied.momentum_buffer
    func.return
  }
  func.func @tied_weights(%x: tensor<4xf32>, %lr: f64) {
    %w = dist.load @tied
    %h = aten.mul(%x, %w) {origin = #dist.origin<forward "embed">} : tensor<4xf32>
    %y = aten.mul(%h, %w) {origin = #dist.origin<forward "head">} : tensor<4xf32>
    %grad = aten.mul(%y, %h) {origin = #dist.origin<backward "head">} : tensor<4xf32>
    %next = optim.sgd(%w, %grad, %lr) {origin = #dist.origin<update>} : tensor<4xf32>
    dist.store %next to @tied
    func.return
  }
}

// -----

// CHECK-LABEL: @placed_states_decide_the_cuts
// CHECK:       %h1 = {{.*}} @m[pp = 0]
// CHECK-NEXT:  %h2 = {{.*}} @m[pp = 0]
// CHECK-NEXT:  %h3 = {{.*}} @m[pp = 1]
dist.mesh @m = <pp = 2>
dist.state @a parameter : !dist.tensor<4xf32, @m[pp = 0], [_]>
dist.state @b parameter : !dist.tensor<4xf32, @m[pp = 0], [_]>
dist.state @c parameter : !dist.tensor<4xf32, @m[pp = 1], [_]>
func.func @startup() {
  %zeros = aten.full() {fill_value = 0} : tensor<4xf32>
  dist.persist %zeros as @a
  dist.persist %zeros as @b
  dist.persist %zeros as @c
  func.return
}
func.func @placed_states_decide_the_cuts(%x: tensor<4xf32>) -> tensor<4xf32> {
  %a = dist.load @a
  %b = dist.load @b
  %c = dist.load @c
  %h1 = aten.mul(%x, %a) {origin = #dist.origin<forward "a">} : tensor<4xf32>
  %h2 = aten.mul(%h1, %b) {origin = #dist.origin<forward "b">} : tensor<4xf32>
  %h3 = aten.mul(%h2, %c) {origin = #dist.origin<forward "c">} : tensor<4xf32>
  func.return %h3 : tensor<4xf32>
}

// -----

// CHECK:       dist.state @w parameter : !dist.tensor<4xf32, @m, [_]>
// CHECK-LABEL: @a_step_that_uses_pp_is_left_alone
// CHECK:       %y = aten.mul(%x, %w) : !dist.tensor<4xf32, @m[pp = 1], [_]>
dist.mesh @m = <pp = 2>
dist.state @w parameter : tensor<4xf32>
func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}
func.func @a_step_that_uses_pp_is_left_alone(%x: !dist.tensor<4xf32, @m[pp = 1], [_]>) {
  %w = dist.load @w
  %y = aten.mul(%x, %w) : tensor<4xf32>
  func.return
}
