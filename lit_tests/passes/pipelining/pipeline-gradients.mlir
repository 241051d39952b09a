// RUN: shardir-opt %s -p 'propagate,master-weights{zero=1},insert-reshards,pipeline' | filecheck %s --check-prefix=AFTER
// RUN: shardir-opt %s -p 'propagate,master-weights{zero=2},insert-reshards,pipeline' | filecheck %s --check-prefix=EACH

// Gradients accumulate on each rank, and are reduced once.
// AFTER-LABEL: @stage0.backward
// AFTER-NOT:   dist.reshard
// AFTER-LABEL: @step(%x: !dist.tensor<8x4xf32, @m, [dp, _]>
// AFTER:       %[[SUM:.*]] = dist.schedule{{.*}} !dist.tensor<4x4xf32, @m, [_, _], partial<sum: dp>>
// AFTER:       dist.reshard %[[SUM]] {{.*}} !dist.tensor<4x4xf32, @m, [dp, _]>

// From ZeRO 2 on, only a shard accumulates.
// EACH-LABEL:  @stage0.backward
// EACH:        dist.reshard %grad {{.*}} !dist.tensor<4x4xf32, @m, [dp, _], partial<sum: mb>>
// EACH-LABEL:  @step
// EACH:        dist.schedule{{.*}} !dist.tensor<4x4xf32, @m, [dp, _]>

dist.mesh @m = <dp = 2, mb = 2>
dist.state @w parameter : tensor<4x4xf32>
func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}
func.func @step(%x: !dist.tensor<8x4xf32, @m, [dp*mb, _]>, %lr: f64) {
  %w = dist.load @w
  %y = aten.mm(%x, %w) : tensor<8x4xf32>
  %xt = aten.permute(%x) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<4x8xf32>
  %grad = aten.mm(%xt, %y) {origin = #dist.origin<backward>} : tensor<4x4xf32>
  %next = optim.sgd(%w, %grad, %lr) {origin = #dist.origin<update>} : tensor<4x4xf32>
  dist.store %next to @w
  func.return
}
