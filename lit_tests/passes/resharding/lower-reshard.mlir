// RUN: shardir-opt %s --split-input-file --verify-diagnostics --lower-reshard | filecheck %s

dist.mesh @m = <dp = 2, tp = 2>

// CHECK-LABEL: @shrinks_before_it_reduces
// CHECK-NEXT:  dist.slice %x : !dist.tensor<8x6xf32, @m, [dp, _], partial<sum: tp>>
// CHECK-NEXT:  dist.all_reduce %{{.*}} over tp : !dist.tensor<8x6xf32, @m, [dp, _]>
func.func @shrinks_before_it_reduces(%x: !dist.tensor<8x6xf32, @m, [_, _], partial<sum: tp>>) {
  %y = dist.reshard %x : !dist.tensor<8x6xf32, @m, [dp, _]>
  func.return
}

// CHECK-LABEL: @one_step_each
// CHECK-NEXT:  %a = dist.reduce_scatter %x over tp
// CHECK-NEXT:  %b = dist.all_to_all %a over tp
// CHECK-NEXT:  %c = dist.all_gather %b over dp*tp
// CHECK-NEXT:  %d = dist.to_partial %c
// CHECK-NEXT:  func.return
func.func @one_step_each(%x: !dist.tensor<7x6xf32, @m, [dp, _], partial<max: tp>>) {
  %a = dist.reshard %x : !dist.tensor<7x6xf32, @m, [dp*tp, _]>
  %b = dist.reshard %a : !dist.tensor<7x6xf32, @m, [dp, (2, 3:tp)]>
  %c = dist.reshard %b : !dist.tensor<7x6xf32, @m, [_, _]>
  %d = dist.reshard %c : !dist.tensor<7x6xf32, @m, [_, _], partial<sum: dp>>
  func.return
}

// CHECK-LABEL: @equal_boxes_fold
// CHECK-NEXT:  func.return
func.func @equal_boxes_fold(%x: !dist.tensor<8xf32, @m, [(2:dp, 4:tp)]>) {
  %y = dist.reshard %x : !dist.tensor<8xf32, @m, [dp*tp]>
  func.return
}

// CHECK-LABEL: @between_slices_without_a_gather
// CHECK-NEXT:  %[[SENT:.*]] = dist.send %x over dp*tp {to = !dist.tensor<8x6xf32, @m[dp = 1], [_, tp]>}
// CHECK-NEXT:  %y = dist.recv %[[SENT]]
// CHECK-NEXT:  %z = dist.broadcast %y over dp
func.func @between_slices_without_a_gather(%x: !dist.tensor<8x6xf32, @m[dp = 0], [tp, _]>) {
  %y = dist.reshard %x : !dist.tensor<8x6xf32, @m[dp = 1], [_, tp]>
  %z = dist.reshard %y : !dist.tensor<8x6xf32, @m, [_, tp]>
  func.return
}

// -----

// Fills and given tensors are made at shard size, and keep the mark.
// CHECK-LABEL: @startup
// CHECK-NEXT:  %a = aten.full() {fill_value = 1} : !dist.tensor<8xf32, @m, [dp]>
// CHECK-NEXT:  dist.persist %a as @a
// CHECK-NEXT:  %[[GIVEN:.*]] = dist.given @b : !dist.tensor<8xf32, @m, [dp]>
// CHECK-NEXT:  %b = aten.to(%[[GIVEN]]) : !dist.tensor<8xbf16, @m, [dp]>
// CHECK-NEXT:  dist.persist %b as @b
dist.mesh @m = <dp = 2>
dist.state @a buffer : !dist.tensor<8xf32, @m, [dp]>
dist.state @b parameter : !dist.tensor<8xbf16, @m, [dp]>
func.func @startup() {
  %ones = aten.full() {fill_value = 1} : !dist.tensor<8xf32, @m, [_]>
  %a = dist.reshard %ones : !dist.tensor<8xf32, @m, [dp]>
  dist.persist %a as @a
  %given = dist.given @b : !dist.tensor<8xf32, @m, [_]>
  %low = aten.to(%given) : !dist.tensor<8xbf16, @m, [_]>
  %b = dist.reshard %low : !dist.tensor<8xbf16, @m, [dp]>
  dist.persist %b as @b
  func.return
}

// -----

dist.mesh @m = <dp = 2>
func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{has no layout yet; run propagate first}}
  %y = dist.reshard %x : !dist.tensor<8xf32, @m, [dp]>
  func.return
}

// -----

dist.mesh @m = <mb = 2>
func.func @across_microbatches(%x: !dist.tensor<8xf32, @m, [mb]>) {
  // expected-error @+1 {{[mb] cannot become [_] within one microbatch; run pipeline first}}
  %y = dist.reshard %x : !dist.tensor<8xf32, @m, [_]>
  func.return
}
