// RUN: shardir-opt %s --localize="rank=0" --fuse | filecheck %s
// RUN: not shardir-opt %s --fuse 2>&1 | filecheck %s --check-prefix=REFUSED

// REFUSED: fuse needs the program of one rank; run localize first
dist.mesh @m = <dp = 2>
!whole = !dist.tensor<4x4xf32, @m, [_, _]>
!split = !dist.tensor<4x4xf32, @m, [dp, _]>

// The product hides the gather, so it must not sink to its sum.
// CHECK-LABEL: @a_product_stays_before_a_wait
// CHECK:         aten.mm
// CHECK-NEXT:    dist.wait
// CHECK-NEXT:    aten.add
func.func @a_product_stays_before_a_wait(%x: !whole, %b: !split) -> !whole {
  %started = dist.all_gather %b {async = true} : !whole
  %p = aten.mm(%x, %x) : !whole
  %bias = dist.wait %started : !whole
  %y = aten.add(%p, %bias) : !whole
  func.return %y : !whole
}

// CHECK-LABEL: @updates_stay_on_their_side_of_a_collective
// CHECK-NEXT:    optim.fused
// CHECK-NEXT:    dist.all_gather
// CHECK-NEXT:    optim.fused
func.func @updates_stay_on_their_side_of_a_collective(%a: !whole, %b: !split, %lr: f64) -> (!whole, !whole) {
  %x = optim.sgd(%a, %a, %lr) : !whole
  %gathered = dist.all_gather %b : !whole
  %y = optim.sgd(%gathered, %a, %lr) : !whole
  func.return %x, %y : !whole, !whole
}
