// RUN: shardir-opt %s --propagate --master-weights=zero=1 | filecheck %s --check-prefix=TYPES
// RUN: shardir-opt %s --propagate --master-weights=zero=1 --insert-reshards --startup-reshard | filecheck %s --check-prefix=STARTUP
// RUN: shardir-opt %s --propagate --master-weights=zero=1 --insert-reshards --startup-reshard --lower-reshard | filecheck %s --check-prefix=LOWERED
// RUN: shardir-opt %s --auto-parallel=zero=1 | filecheck %s --check-prefixes=TYPES,LOWERED
// RUN: shardir-opt %s --auto-parallel=zero=1 | shardir-opt --auto-parallel | filecheck %s --check-prefix=LOWERED
// RUN: shardir-opt %s --auto-parallel="zero=3 master_grad=true" | filecheck %s --check-prefix=THREE
// RUN: sed 's/dp/rows/g' %s | not shardir-opt --auto-parallel=zero=1 2>&1 | filecheck %s --check-prefix=REFUSED

// TYPES:      dist.state @w parameter : !dist.tensor<16x4xbf16, @m, [_, tp]>
// TYPES-NEXT: dist.state @w.master master of @w : !dist.tensor<16x4xf32, @m, [dp, tp]>

// STARTUP:      %[[PART:.*]] = dist.reshard %init : !dist.tensor<16x4xf32, @m, [dp, tp]>
// STARTUP:      dist.persist %[[PART]] as @w.master

// LOWERED:      %[[SHARD:.*]] = dist.slice %init : !dist.tensor<16x4xf32, @m, [dp, tp]>
// LOWERED:      dist.persist %[[SHARD]] as @w.master
// LOWERED:      dist.reduce_scatter {{.*}} !dist.tensor<16x4xbf16, @m, [dp, tp]>
// LOWERED:      optim.sgd{{.*}} !dist.tensor<16x4xf32, @m, [dp, tp]>
// LOWERED:      dist.all_gather {{.*}} !dist.tensor<16x4xbf16, @m, [_, tp]>

// THREE:     dist.state @w parameter : !dist.tensor<16x4xbf16, @m, [dp, tp]>
// THREE:     dist.all_gather {{.*}} !dist.tensor<16x4xbf16, @m, [_, tp]>
// THREE:     dist.reduce_scatter {{.*}} !dist.tensor<16x4xf32, @m, [dp, tp]>
// THREE-NOT: dist.all_gather

// REFUSED: error: zero=1 splits state over the axis

dist.mesh @m = <dp = 2, tp = 2>
dist.state @w parameter : !dist.tensor<16x4xbf16, @m, [_, tp]>

func.func @startup() {
  %init = aten.randn() {replicated = true} : tensor<16x4xf32>
  %low = aten.to(%init) : tensor<16x4xbf16>
  dist.persist %low as @w
  func.return
}

func.func @step(%x: !dist.tensor<8x16xbf16, @m, [dp, _]>, %lr: f64) {
  %w = dist.load @w
  %y = aten.mm(%x, %w) : tensor<8x4xbf16>
  %xt = aten.permute(%x) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<16x8xbf16>
  %grad = aten.mm(%xt, %y) {origin = #dist.origin<backward>} : tensor<16x4xbf16>
  %next = optim.sgd(%w, %grad, %lr) {origin = #dist.origin<update>} : tensor<16x4xbf16>
  dist.store %next to @w
  func.return
}
