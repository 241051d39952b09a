// RUN: shardir-opt %s --split-input-file --verify-diagnostics --startup-reshard --startup-reshard | filecheck %s
// RUN: shardir-opt %s --split-input-file --verify-diagnostics --startup-reshard --lower-reshard | filecheck %s --check-prefix=LOWERED

// One random value feeds two states, and a third through a cast.
// CHECK:      %init = aten.randn
// CHECK-NEXT: %[[STAGE:.*]] = dist.reshard %init : !dist.tensor<6x4xf32, @m[pp = 1], [_, dp]>
// CHECK-NEXT: %[[ROWS:.*]] = dist.reshard %init : !dist.tensor<6x4xf32, @m, [dp, _]>
// CHECK-NEXT: %low = aten.to(%init)
// CHECK-NEXT: dist.persist %low as @w
// CHECK-NEXT: dist.persist %[[ROWS]] as @w.master
// CHECK-NEXT: dist.persist %[[STAGE]] as @copy

// LOWERED:      %[[ROWS:.*]] = dist.slice %init : !dist.tensor<6x4xf32, @m, [dp, _]>
// LOWERED:      dist.persist %[[ROWS]] as @w.master
// LOWERED-NEXT: dist.persist
// LOWERED-NEXT: %[[ZEROS:.*]] = aten.full() {fill_value = 0} : !dist.tensor<6x4xf32, @m, [dp, _]>
// LOWERED-NEXT: dist.persist %[[ZEROS]] as @w.exp_avg
dist.mesh @m = <dp = 2, pp = 2>
dist.state @w parameter : !dist.tensor<6x4xbf16, @m, [_, _]>
dist.state @w.master master of @w : !dist.tensor<6x4xf32, @m, [dp, _]>
dist.state @w.exp_avg moment of @w : !dist.tensor<6x4xf32, @m, [dp, _]>
dist.state @copy buffer : !dist.tensor<6x4xf32, @m[pp = 1], [_, dp]>
func.func @startup() {
  %init = aten.randn() {replicated = true} : !dist.tensor<6x4xf32, @m, [_, _]>
  %low = aten.to(%init) : !dist.tensor<6x4xbf16, @m, [_, _]>
  dist.persist %low as @w
  dist.persist %init as @w.master
  dist.persist %init as @copy
  %zeros = aten.full() {fill_value = 0} : !dist.tensor<6x4xf32, @m, [_, _]>
  dist.persist %zeros as @w.exp_avg
  func.return
}

// -----

dist.mesh @m = <dp = 2>
dist.state @w parameter : tensor<4xf32>
func.func @startup() {
  %w = dist.given @w
  // expected-error @+1 {{@w or its initializer has no layout yet; run propagate first}}
  dist.persist %w as @w
  func.return
}
