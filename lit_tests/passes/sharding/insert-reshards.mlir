// RUN: shardir-opt %s --split-input-file --verify-diagnostics --insert-reshards --verify-sharding | filecheck %s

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

// -----

// CHECK-LABEL: @a_chain_becomes_one_reshard
// CHECK-NEXT:  %columns = dist.reshard %x : !dist.tensor<4x4xf32, @m, [_, tp]>
// CHECK-NEXT:  func.return
dist.mesh @m = <tp = 2>
!columns = !dist.tensor<4x4xf32, @m, [_, tp]>
func.func @a_chain_becomes_one_reshard(%x: !dist.tensor<4x4xf32, @m, [tp, _]>) -> !columns {
  %replicated = dist.reshard %x : !dist.tensor<4x4xf32, @m, [_, _]>
  %columns = dist.reshard %replicated : !columns
  func.return %columns : !columns
}

// -----

// CHECK-LABEL: @a_move_comes_early_and_a_gather_late
// CHECK-NEXT:  %[[MOVED:.*]] = dist.reshard %x : !dist.tensor<4xf32, @m[pp = 1], [tp]>
// CHECK-NEXT:  %a = aten.exp(%x)
// CHECK-NEXT:  %b = aten.sin(%[[MOVED]])
// CHECK-NEXT:  %[[GATHERED:.*]] = dist.reshard %[[MOVED]]
// CHECK-NEXT:  %c = aten.cumsum(%[[GATHERED]])
dist.mesh @m = <pp = 2, tp = 2>
func.func @a_move_comes_early_and_a_gather_late(%x: !dist.tensor<4xf32, @m[pp = 0], [tp]>) {
  %a = aten.exp(%x) : !dist.tensor<4xf32, @m[pp = 0], [tp]>
  %b = aten.sin(%x) : !dist.tensor<4xf32, @m[pp = 1], [tp]>
  %c = aten.cumsum(%x) {dim = 0, origin = #dist.origin<backward>} : !dist.tensor<4xf32, @m[pp = 1], [_]>
  func.return
}

// -----

// CHECK-LABEL: @the_result_moves_if_that_sends_less
// CHECK-NEXT:  %y = aten.mm(%x, %w) : !dist.tensor<512x1024xf32, @m, [_, _], partial<sum: tp>>
// CHECK-NEXT:  %[[ROWS:.*]] = dist.reshard %y : !dist.tensor<512x1024xf32, @m, [tp, _]>
// CHECK-NEXT:  func.return %[[ROWS]]
dist.mesh @m = <tp = 2>
!rows = !dist.tensor<512x1024xf32, @m, [tp, _]>
func.func @the_result_moves_if_that_sends_less(%x: !dist.tensor<512x4096xf32, @m, [_, tp]>,
                                               %w: !dist.tensor<4096x1024xf32, @m, [tp, _]>) -> !rows {
  %y = aten.mm(%x, %w) : !rows
  func.return %y : !rows
}

// -----

// CHECK-LABEL: @a_narrowing_cast_comes_before_the_gather
// CHECK-NEXT:  %y = aten.to(%x) : !dist.tensor<8xbf16, @m, [tp]>
// CHECK-NEXT:  dist.reshard %y
dist.mesh @m = <tp = 2>
!narrow = !dist.tensor<8xbf16, @m, [_]>
func.func @a_narrowing_cast_comes_before_the_gather(%x: !dist.tensor<8xf32, @m, [tp]>) -> !narrow {
  %y = aten.to(%x) : !narrow
  func.return %y : !narrow
}

// -----

// CHECK-LABEL: @a_gather_that_another_op_needs_is_free
// CHECK-NEXT:  %[[GATHERED:.*]] = dist.reshard %x
// CHECK-NEXT:  %y = aten.to(%[[GATHERED]])
// CHECK-NEXT:  %z = aten.cumsum(%[[GATHERED]])
dist.mesh @m = <tp = 2>
func.func @a_gather_that_another_op_needs_is_free(%x: !dist.tensor<8xf32, @m, [tp]>) {
  %y = aten.to(%x) : !dist.tensor<8xbf16, @m, [_]>
  %z = aten.cumsum(%x) {dim = 0} : !dist.tensor<8xf32, @m, [_]>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @a_result_that_the_rule_cannot_give(%x: !dist.tensor<4xf32, @m, [_]>) {
  // expected-error @+1 {{aten.cumsum cannot give results ([tp]); run propagate first}}
  %y = aten.cumsum(%x) {dim = 0} : !dist.tensor<4xf32, @m, [tp]>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @no_layout(%x: !dist.tensor<4xf32, @m, [tp]>) {
  // expected-error @+1 {{a tensor has no layout yet; run propagate first}}
  %y = aten.exp(%x) : tensor<4xf32>
  func.return
}
