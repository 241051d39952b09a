// RUN: shardir-opt %s --split-input-file --verify-diagnostics --propagate | filecheck %s

// CHECK-LABEL: @backwards_from_the_result
// CHECK-SAME:  %x: !dist.tensor<8x4xf32, @m, [dp, _]>, %w: !dist.tensor<4x6xf32, @m, [_, tp]>
dist.mesh @m = <dp = 2, tp = 2>
func.func @backwards_from_the_result(%x: tensor<8x4xf32>, %w: tensor<4x6xf32>) -> !dist.tensor<8x6xf32, @m, [dp, tp]> {
  %h = aten.mm(%x, %w) : tensor<8x6xf32>
  %y = aten.relu(%h) : !dist.tensor<8x6xf32, @m, [dp, tp]>
  func.return %y : !dist.tensor<8x6xf32, @m, [dp, tp]>
}

// -----

// CHECK-LABEL: @partials_pass_linear_ops_only
// CHECK:  %both = aten.add(%a, %b) : !dist.tensor<f32, @m, [], partial<sum: tp>>
// CHECK:  %half = {{.*}} partial<sum: tp>>
// CHECK:  %shifted = {{.*}} : !dist.tensor<f32, @m, []>
dist.mesh @m = <tp = 2>
func.func @partials_pass_linear_ops_only(%x: !dist.tensor<6xf32, @m, [tp]>) -> tensor<f32> {
  %a = aten.sum(%x) : tensor<f32>
  %b = aten.sum(%x) : tensor<f32>
  %both = aten.add(%a, %b) : tensor<f32>
  %half = aten.mul(%both) {other = 0.5} : tensor<f32>
  %shifted = aten.add(%half) {other = 3} : tensor<f32>
  func.return %shifted : tensor<f32>
}

// -----

// CHECK-LABEL: @flattening_keeps_both_axes
// CHECK:  %flat = aten.view(%x) : !dist.tensor<24x8xf32, @m, [(4:dp, 6:tp), _]>
dist.mesh @m = <dp = 2, tp = 2>
func.func @flattening_keeps_both_axes(%x: !dist.tensor<4x6x8xf32, @m, [dp, tp, _]>) -> tensor<24x8xf32> {
  %flat = aten.view(%x) : tensor<24x8xf32>
  func.return %flat : tensor<24x8xf32>
}

// -----

// A hint picks the factor that later ops can split: here each half of a fused projection.
// CHECK:       dist.state @fused parameter : !dist.tensor<4x16xf32, @m, [_, (2, 8:tp)]>
// CHECK:       dist.state @down parameter : !dist.tensor<8x4xf32, @m, [tp, _]>
// CHECK:       dist.state @unused parameter : !dist.tensor<3xf32, @m, [_]>
// CHECK-LABEL: @step
// CHECK:       partial<sum: tp>
// CHECK-NEXT:  dist.reshard
dist.mesh @m = <tp = 2>
dist.state @fused parameter : tensor<4x16xf32> {hint = {dim = 1, axis = "tp"}}
dist.state @down parameter : tensor<8x4xf32>
dist.state @unused parameter : tensor<3xf32>
func.func @startup() {
  %fused = dist.given @fused
  %down = dist.given @down
  %unused = dist.given @unused
  dist.persist %fused as @fused
  dist.persist %down as @down
  dist.persist %unused as @unused
  func.return
}
func.func @step(%x: !dist.tensor<2x4xf32, @m, [_, _]>) -> tensor<2x4xf32> {
  %fused = dist.load @fused
  %down = dist.load @down
  %both = aten.mm(%x, %fused) : tensor<2x16xf32>
  %gate = aten.slice(%both) {dim = 1, start = 0, end = 8, step = 1} : tensor<2x8xf32>
  %up = aten.slice(%both) {dim = 1, start = 8, end = 16, step = 1} : tensor<2x8xf32>
  %gated = aten.mul(%gate, %up) : tensor<2x8xf32>
  %y = aten.mm(%gated, %down) : tensor<2x4xf32>
  func.return %y : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: @a_split_softmax_is_not_gathered
// CHECK:  aten.amax{{.*}} partial<max: tp>
// CHECK:  func.return {{.*}} [_, tp]>
dist.mesh @m = <tp = 2>
func.func @a_split_softmax_is_not_gathered(%x: !dist.tensor<2x9xf32, @m, [_, tp]>) -> tensor<2x9xf32> {
  %y = aten._log_softmax(%x) {dim = 1, half_to_float = false} : tensor<2x9xf32>
  func.return %y : tensor<2x9xf32>
}

// -----

// CHECK-LABEL: @a_type_that_the_rule_cannot_give
// CHECK-NEXT:  %y = aten.cumsum(%x) {{.*}} [_]>
// CHECK-NEXT:  dist.reshard %y : !dist.tensor<6xf32, @m, [tp]>
dist.mesh @m = <tp = 2>
func.func @a_type_that_the_rule_cannot_give(%x: tensor<6xf32>) -> !dist.tensor<6xf32, @m, [tp]> {
  %y = aten.cumsum(%x) {dim = 0} : !dist.tensor<6xf32, @m, [tp]>
  func.return %y : !dist.tensor<6xf32, @m, [tp]>
}

// -----

dist.mesh @m = <tp = 2>
func.func @no_rule(%x: !dist.tensor<4x4xf32, @m, [tp, _]>) -> tensor<4x4xf32> {
  // expected-remark @+1 {{aten.linalg_matrix_exp.default has no sharding rule}}
  %y = aten.call(%x) {target = "aten.linalg_matrix_exp.default"} : tensor<4x4xf32>
  func.return %y : tensor<4x4xf32>
}

// -----

dist.mesh @m = <dp = 2>
// expected-error @+1 {{the hint of @w names an unknown axis 'tp'}}
dist.state @w parameter : tensor<4xf32> {hint = {dim = 0, axis = "tp"}}
func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}

// -----

dist.mesh @m = <tp = 2>
// expected-error @+1 {{the hint of @w must name one of its dims}}
dist.state @w parameter : tensor<4xf32> {hint = {dim = 1, axis = "tp"}}
func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}

// -----

// CHECK-LABEL: @a_wanted_layout_does_not_move_the_operands
// CHECK-NEXT:  %p = aten.mm(%x, %w) : !dist.tensor<512x1024xf32, @m, [_, _], partial<sum: tp>>
dist.mesh @m = <tp = 2>
func.func @a_wanted_layout_does_not_move_the_operands(%x: !dist.tensor<512x4096xf32, @m, [_, tp]>,
                                                      %w: !dist.tensor<4096x1024xf32, @m, [tp, _]>) {
  %p = aten.mm(%x, %w) : tensor<512x1024xf32>
  %r = dist.reshard %p : !dist.tensor<512x1024xf32, @m, [tp, _]>
  func.return
}

// -----

// CHECK-LABEL: @small_operands_move_rather_than_a_large_result
// CHECK-NEXT:  %y = aten.mm(%x, %w) : !dist.tensor<512x1024xf32, @m, [_, tp]>
// CHECK-NEXT:  func.return %y
dist.mesh @m = <tp = 2>
func.func @small_operands_move_rather_than_a_large_result(%x: !dist.tensor<512x2xf32, @m, [_, tp]>,
    %w: !dist.tensor<2x1024xf32, @m, [tp, _]>) -> tensor<512x1024xf32> {
  %y = aten.mm(%x, %w) : tensor<512x1024xf32>
  func.return %y : tensor<512x1024xf32>
}

// -----

// CHECK:       dist.mesh @m = <dp = 2, mb = 2>
// CHECK-LABEL: @inputs_with_the_batch_gain_mb
// CHECK-SAME:  %x: !dist.tensor<8x3xf32, @m, [dp*mb, _]>, %scale: !dist.tensor<3xf32, @m, [_]>
builtin.module attributes {shardir.microbatches = 2} {
  dist.mesh @m = <dp = 2>
  func.func @inputs_with_the_batch_gain_mb(%x: !dist.tensor<8x3xf32, @m, [dp, _]>, %scale: tensor<3xf32>) {
    %y = aten.mul(%x, %scale) : tensor<8x3xf32>
    func.return
  }
}

// -----

// CHECK-LABEL: @sequence_parallel_scatters_the_dim_after_the_batch
// CHECK-NEXT:  %p = {{.*}} [_, _, _], partial<sum: tp>>
// CHECK-NEXT:  %y = {{.*}} [_, tp, _]>
builtin.module attributes {shardir.sequence_parallel = true} {
  dist.mesh @m = <tp = 2>
  func.func @sequence_parallel_scatters_the_dim_after_the_batch(%x: !dist.tensor<2x6x4xf32, @m, [_, _, tp]>,
      %w: !dist.tensor<2x4x8xf32, @m, [_, tp, _]>) -> tensor<2x6x8xf32> {
    %p = aten.bmm(%x, %w) : tensor<2x6x8xf32>
    %y = aten.relu(%p) : tensor<2x6x8xf32>
    func.return %y : tensor<2x6x8xf32>
  }
}

// -----

// expected-error @below {{sequence_parallel needs a 'tp' axis}}
builtin.module attributes {shardir.sequence_parallel = true} {
  dist.mesh @m = <dp = 2>
  func.func @main(%x: tensor<4xf32>) {
    func.return
  }
}

// -----

// expected-error @below {{no mesh}}
func.func @main(%x: tensor<4xf32>) {
  func.return
}
