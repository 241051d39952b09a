// RUN: shardir-opt %s --propagate --master-weights=zero=3 --cast-shards | filecheck %s --check-prefix=CAST
// RUN: shardir-opt %s --propagate --master-weights=zero=3 --cast-shards --insert-reshards --lower-reshard | filecheck %s --check-prefix=THREE
// RUN: shardir-opt %s --auto-parallel="zero=3 microbatches=2" | filecheck %s --check-prefix=LOOP
// RUN: shardir-opt %s --auto-parallel=zero=1 | filecheck %s --check-prefix=ONE

// A cast of a view becomes a view of the shard's cast.
// CAST:      %[[LOW:.*]] = aten.to(%w) : !dist.tensor<16x16xbf16, @m, [dp, _]>
// CAST-NEXT: %wt = aten.permute(%[[LOW]]) {{.*}} !dist.tensor<16x16xbf16, @m, [_, _]>

// Each phase casts and gathers for itself, and the gradient is scattered in the parameter's dtype.
// THREE:      %[[FIRST:.*]] = aten.to(%w)
// THREE-NEXT: dist.all_gather %[[FIRST]] {{.*}}16x16xbf16
// THREE:      %[[AGAIN:.*]] = aten.to(%w) {origin = #dist.origin<backward>}
// THREE-NEXT: dist.all_gather %[[AGAIN]] {{.*}}16x16xbf16
// THREE:      dist.reduce_scatter {{.*}} !dist.tensor<16x16xf32, @m, [dp, _]>

// So does each call of a stage.
// LOOP:      func.func {{.*}}@stage0.forward
// LOOP:      aten.to{{.*}} !dist.tensor<16x16xbf16, @m, [dp, _]>
// LOOP-NEXT: dist.all_gather {{.*}}16x16xbf16
// LOOP:      func.func {{.*}}@stage0.backward
// LOOP:      aten.to{{.*}} !dist.tensor<16x16xbf16, @m, [dp, _]>
// LOOP-NEXT: dist.all_gather {{.*}}16x16xbf16
// LOOP:      dist.reduce_scatter {{.*}}16x16xf32

// ONE-NOT: dist.all_gather
// ONE:     dist.reduce_scatter {{.*}} !dist.tensor<16x16xf32, @m, [dp, _]>

dist.mesh @m = <dp = 2>
dist.state @w parameter : tensor<16x16xf32>

func.func @startup() {
  %init = aten.randn() {replicated = true} : tensor<16x16xf32>
  dist.persist %init as @w
  func.return
}

func.func @step(%x: !dist.tensor<64x16xbf16, @m, [dp, _]>, %lr: f64) {
  %w = dist.load @w
  %wt = aten.permute(%w) {dims = [1, 0]} : tensor<16x16xf32>
  %low = aten.to(%wt) : tensor<16x16xbf16>
  %y = aten.mm(%x, %low) : tensor<64x16xbf16>
  %dy = aten.mm(%y, %low) {origin = #dist.origin<backward>} : tensor<64x16xbf16>
  %dyt = aten.permute(%dy) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<16x64xbf16>
  %narrow = aten.mm(%dyt, %x) {origin = #dist.origin<backward>} : tensor<16x16xbf16>
  %grad = aten.to(%narrow) {origin = #dist.origin<backward>} : tensor<16x16xf32>
  %next = optim.sgd(%w, %grad, %lr) {origin = #dist.origin<update>} : tensor<16x16xf32>
  dist.store %next to @w
  func.return
}
