// RUN: shardir-opt %s --group-zero=zero-group=4 | filecheck %s --check-prefix=SPLIT
// RUN: shardir-opt %s --group-zero=zero-group=4 --group-zero | filecheck %s --check-prefix=SPLIT
// RUN: shardir-opt %s --group-zero=zero-group=8 | filecheck %s --check-prefix=WHOLE
// RUN: shardir-opt %s --auto-parallel="zero=3 zero_group=4" | filecheck %s --check-prefix=THREE
// RUN: shardir-opt %s --auto-parallel="zero=2 zero_group=4 microbatches=2" | filecheck %s --check-prefix=LOOP
// RUN: not shardir-opt %s --group-zero=zero-group=3 2>&1 | filecheck %s --check-prefix=REFUSED

// SPLIT:      dist.mesh @m = <dp.0 = 2, dp.1 = 4>
// SPLIT:      func.func @step(%x: !dist.tensor<16x12xf32, @m, [dp.0*dp.1, _]>

// WHOLE:      dist.mesh @m = <dp = 8>

// Only the gradient's shard crosses `dp.0`.
// THREE:      dist.state @w parameter : !dist.tensor<12x3xf32, @m, [dp.1, _]>
// THREE:      func.func @step
// THREE:      dist.all_gather {{.*}} !dist.tensor<12x3xf32, @m, [_, _]>
// THREE:      dist.reduce_scatter {{.*}} !dist.tensor<12x3xf32, @m, [dp.1, _], partial<sum: dp.0>>
// THREE:      dist.all_reduce {{.*}} !dist.tensor<12x3xf32, @m, [dp.1, _]>

// It does so once a step, however many microbatches there are.
// LOOP:       func.func private @stage0.backward
// LOOP:       dist.reduce_scatter {{.*}} [dp.1, _], partial<sum: dp.0*mb>>
// LOOP-NOT:   dist.all_reduce
// LOOP:       dist.schedule
// LOOP:       dist.all_reduce {{.*}} !dist.tensor<12x3xf32, @m, [dp.1, _]>

// REFUSED:    error: zero_group=3 does not divide the data ranks of <dp = 8> into groups of neighbours; the choices are 1, 2, 4, 8

dist.mesh @m = <dp = 8>
dist.state @w parameter : tensor<12x3xf32>

func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}

func.func @step(%x: !dist.tensor<16x12xf32, @m, [dp, _]>, %lr: f64) {
  %w = dist.load @w
  %y = aten.mm(%x, %w) : tensor<16x3xf32>
  %xt = aten.permute(%x) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<12x16xf32>
  %grad = aten.mm(%xt, %y) {origin = #dist.origin<backward>} : tensor<12x3xf32>
  %next = optim.sgd(%w, %grad, %lr) {origin = #dist.origin<update>} : tensor<12x3xf32>
  dist.store %next to @w
  func.return
}
