// RUN: shardir-opt %s --propagate | filecheck %s --check-prefix=PROPAGATED
// RUN: shardir-opt %s --propagate --insert-reshards --lower-reshard | filecheck %s --check-prefix=LOWERED
// RUN: shardir-opt %s --auto-parallel=zero=1 | filecheck %s --check-prefix=ZERO
// RUN: sed 's/of @w/of @v/' %s | not shardir-opt 2>&1 | filecheck %s --check-prefix=UNKNOWN
// RUN: sed 's/@w parameter/@w buffer/' %s | not shardir-opt 2>&1 | filecheck %s --check-prefix=BUFFER
// RUN: sed '/%marked/s/16x4/8x4/; s/%grad of/%y of/; s/-> tensor<16x4/-> tensor<8x4/' %s | not shardir-opt 2>&1 | filecheck %s --check-prefix=SHAPE

// The marker alone, with no update, gives a gradient its parameter's layout.
// PROPAGATED: optim.gradient %grad of @w {{.*}}: !dist.tensor<16x4xf32, @m, [_, tp]>

// LOWERED:     dist.all_reduce {{.*}} !dist.tensor<16x4xf32, @m, [_, tp]>
// LOWERED-NOT: optim.gradient

// ZERO: dist.reduce_scatter {{.*}} !dist.tensor<16x4xf32, @m, [dp, tp]>

// UNKNOWN: error: unknown state @v
// BUFFER:  error: only a parameter has a gradient, but @w is a buffer
// SHAPE:   error: the gradient is tensor<8x4xf32>, but state @w is

dist.mesh @m = <dp = 2, tp = 2>
dist.state @w parameter : !dist.tensor<16x4xf32, @m, [_, tp]>

func.func @startup() {
  %init = dist.given @w
  dist.persist %init as @w
  func.return
}

func.func @step(%x: !dist.tensor<8x16xf32, @m, [dp, _]>) -> tensor<16x4xf32> {
  %w = dist.load @w
  %y = aten.mm(%x, %w) : tensor<8x4xf32>
  %xt = aten.permute(%x) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<16x8xf32>
  %grad = aten.mm(%xt, %y) {origin = #dist.origin<backward>} : tensor<16x4xf32>
  %marked = optim.gradient %grad of @w : tensor<16x4xf32>
  func.return %marked : tensor<16x4xf32>
}
