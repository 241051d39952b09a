// RUN: shardir-opt %s --split-input-file --insert-reshards --verify-sharding | filecheck %s

// CHECK-LABEL: @one_reduction_serves_every_use
// CHECK-NEXT:  %[[SUM:.*]] = dist.reshard %x : !dist.tensor<4xf32, @m, [_]>
// CHECK-NEXT:  aten.exp(%[[SUM]])
// CHECK-NEXT:  %[[PART:.*]] = dist.reshard %[[SUM]]
// CHECK-NEXT:  aten.sin(%[[PART]])
dist.mesh @m = <tp = 2>
func.func @one_reduction_serves_every_use(%x: !dist.tensor<4xf32, @m, [_], partial<sum: tp>>) {
  %a = aten.exp(%x) : !dist.tensor<4xf32, @m, [_]>
  %b = aten.sin(%x) {origin = #dist.origin<backward>} : !dist.tensor<4xf32, @m, [tp]>
  func.return
}

// -----

// CHECK-LABEL: @each_phase_gathers_for_itself
// CHECK-NEXT:  %[[FIRST:.*]] = dist.reshard %w
// CHECK-NEXT:  %t = aten.permute(%[[FIRST]])
// CHECK-NEXT:  aten.exp(%t)
// CHECK-NEXT:  aten.cos(%[[FIRST]])
// CHECK-NEXT:  %[[AGAIN:.*]] = dist.reshard %w
// CHECK-NEXT:  %[[VIEW:.*]] = aten.permute(%[[AGAIN]])
// CHECK-NEXT:  aten.sin(%[[VIEW]])
dist.mesh @m = <dp = 2>
func.func @each_phase_gathers_for_itself(%w: !dist.tensor<4x2xf32, @m, [dp, _]>) {
  %t = aten.permute(%w) {dims = [1, 0]} : !dist.tensor<2x4xf32, @m, [_, _]>
  %a = aten.exp(%t) : !dist.tensor<2x4xf32, @m, [_, _]>
  %b = aten.cos(%w) : !dist.tensor<4x2xf32, @m, [_, _]>
  %c = aten.sin(%t) {origin = #dist.origin<backward>} : !dist.tensor<2x4xf32, @m, [_, _]>
  func.return
}

// -----

// CHECK-LABEL: @a_round_trip_folds_away
// CHECK-NEXT:  func.return %x
dist.mesh @m = <tp = 2>
func.func @a_round_trip_folds_away(%x: !dist.tensor<4xf32, @m, [tp]>) -> !dist.tensor<4xf32, @m, [tp]> {
  %whole = dist.reshard %x : !dist.tensor<4xf32, @m, [_]>
  %back = dist.reshard %whole : !dist.tensor<4xf32, @m, [(2:tp, 2)]>
  func.return %back : !dist.tensor<4xf32, @m, [tp]>
}

// -----

// The backward is written as split by heads, but must make the mask that the forward made on shards of the batch.
// CHECK-LABEL: @a_dropout_mask_is_made_again_on_the_same_shards
// CHECK:       %dq, %dk, %dv = aten.attention_backward({{.*}} : !dist.tensor<2x2x4x8xf32, @m, [dp, _, _, _]>,
// CHECK-DAG:   dist.reshard %dq {{.*}}: !dist.tensor<2x2x4x8xf32, @m, [_, dp, _, _]>
dist.mesh @m = <dp = 2>
!rows = !dist.tensor<2x2x4x8xf32, @m, [dp, _, _, _]>
!heads = !dist.tensor<2x2x4x8xf32, @m, [_, dp, _, _]>
func.func @a_dropout_mask_is_made_again_on_the_same_shards(%x: !heads, %grad: !heads) -> !heads {
  %out, %lse = aten.attention(%x, %x, %x) {dropout_p = 0.5, site = 0} : !rows, !dist.tensor<2x2x4xf32, @m, [dp, _, _]>
  %dq, %dk, %dv = aten.attention_backward(%grad, %x, %x, %x, %out, %lse) {dropout_p = 0.5, site = 0} : !heads, !heads, !heads
  func.return %dq : !heads
}
