// RUN: shardir-opt %s --split-input-file --verify-diagnostics --verify-sharding

dist.mesh @m = <tp = 2>
func.func @reduced_once(%x: !dist.tensor<3x4xf32, @m, [_, tp]>, %w: !dist.tensor<4x1xf32, @m, [tp, _]>,
                        %bias: !dist.tensor<1xf32, @m, [_]>) -> !dist.tensor<3x1xf32, @m, [_, _]> {
  %p = aten.mm(%x, %w) : !dist.tensor<3x1xf32, @m, [_, _], partial<sum: tp>>
  %twice = aten.add(%p, %p) : !dist.tensor<3x1xf32, @m, [_, _], partial<sum: tp>>
  %y = dist.all_reduce %twice over tp : !dist.tensor<3x1xf32, @m, [_, _]>
  %z = aten.add(%y, %bias) : !dist.tensor<3x1xf32, @m, [_, _]>
  func.return %z : !dist.tensor<3x1xf32, @m, [_, _]>
}

// -----

dist.mesh @m = <tp = 2>
func.func @dropped_all_reduce(%x: !dist.tensor<3x4xf32, @m, [_, tp]>, %w: !dist.tensor<4x1xf32, @m, [tp, _]>) {
  // expected-error @+1 {{aten.mm cannot take ([_, tp]; [tp, _]) to ([_, _]): these operands give ([_, _], partial<sum: tp>)}}
  %y = aten.mm(%x, %w) : !dist.tensor<3x1xf32, @m, [_, _]>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @partial_escapes(%x: !dist.tensor<6xf32, @m, [tp]>) -> !dist.tensor<f32, @m, [], partial<sum: tp>> {
  %sum = aten.sum(%x) {dim = [0], keepdim = false} : !dist.tensor<f32, @m, [], partial<sum: tp>>
  // expected-error @+1 {{a partial value, [], partial<sum: tp>, escapes from @partial_escapes}}
  func.return %sum : !dist.tensor<f32, @m, [], partial<sum: tp>>
}

// -----

dist.mesh @m = <tp = 2>
func.func @non_linear_on_partial(%p: !dist.tensor<3xf32, @m, [_], partial<sum: tp>>) {
  // expected-error @+1 {{it is not linear in operand 0; reshard operand 0 to [_] first}}
  %y = aten.relu(%p) : !dist.tensor<3xf32, @m, [_], partial<sum: tp>>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @bias_on_partial(%p: !dist.tensor<3xf32, @m, [_], partial<sum: tp>>, %bias: !dist.tensor<3xf32, @m, [_]>) {
  // expected-error @+1 {{operand 1 would count once for each rank along tp}}
  %y = aten.add(%p, %bias) : !dist.tensor<3xf32, @m, [_], partial<sum: tp>>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @operands_disagree(%x: !dist.tensor<4x4xf32, @m, [tp, _]>, %y: !dist.tensor<4x4xf32, @m, [_, tp]>) {
  // expected-error @+1 {{does not admit these operands; reshard them, for example to ([tp, _]; [tp, _])}}
  %z = aten.mul(%x, %y) : !dist.tensor<4x4xf32, @m, [tp, _]>
  func.return
}

// -----

dist.mesh @m = <pp = 2>
func.func @operand_on_another_stage(%x: !dist.tensor<4xf32, @m[pp = 0], [_]>) {
  // expected-error @+1 {{they lie on different slices of the mesh}}
  %y = aten.relu(%x) : !dist.tensor<4xf32, @m[pp = 1], [_]>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @no_layout(%x: !dist.tensor<4xf32, @m, [tp]>) {
  // expected-error @+1 {{a tensor has no layout yet; run propagate first}}
  %y = aten.relu(%x) : tensor<4xf32>
  func.return
}

// -----

dist.mesh @m = <pp = 2>
func.func @exchange_in_turn(%a: !dist.tensor<4xf32, @m[pp = 0], [_]>, %b: !dist.tensor<4xf32, @m[pp = 1], [_]>) {
  %s = dist.send %a {to = !dist.tensor<4xf32, @m[pp = 1], [_]>} : !dist.tensor<4xf32, @m[pp = 0], [_]>
  %x = dist.recv %s : !dist.tensor<4xf32, @m[pp = 1], [_]>
  %t = dist.send %b {to = !dist.tensor<4xf32, @m[pp = 0], [_]>} : !dist.tensor<4xf32, @m[pp = 1], [_]>
  %y = dist.recv %t : !dist.tensor<4xf32, @m[pp = 0], [_]>
  func.return
}

// -----

dist.mesh @m = <pp = 2>
func.func @both_send_first(%a: !dist.tensor<4xf32, @m[pp = 0], [_]>, %b: !dist.tensor<4xf32, @m[pp = 1], [_]>) {
  // expected-error @+1 {{the ranks can deadlock: [pp = 0] waits in dist.send}}
  %s = dist.send %a {to = !dist.tensor<4xf32, @m[pp = 1], [_]>} : !dist.tensor<4xf32, @m[pp = 0], [_]>
  %t = dist.send %b {to = !dist.tensor<4xf32, @m[pp = 0], [_]>} : !dist.tensor<4xf32, @m[pp = 1], [_]>
  %x = dist.recv %s : !dist.tensor<4xf32, @m[pp = 1], [_]>
  %y = dist.recv %t : !dist.tensor<4xf32, @m[pp = 0], [_]>
  func.return
}

// -----

dist.mesh @m = <pp = 2>
func.func @collective_before_the_receive(%a: !dist.tensor<4xf32, @m[pp = 0], [_]>,
                                         %p: !dist.tensor<f32, @m, [], partial<sum: pp>>) {
  // expected-error @+1 {{while [pp = 1] waits in dist.all_reduce}}
  %s = dist.send %a {to = !dist.tensor<4xf32, @m[pp = 1], [_]>} : !dist.tensor<4xf32, @m[pp = 0], [_]>
  %r = dist.all_reduce %p over pp : !dist.tensor<f32, @m, []>
  %x = dist.recv %s : !dist.tensor<4xf32, @m[pp = 1], [_]>
  func.return
}

// -----

dist.mesh @m = <pp = 2>
func.func @send_without_receive(%a: !dist.tensor<4xf32, @m[pp = 0], [_]>) {
  // expected-error @+1 {{the result must go to one dist.recv}}
  %s = dist.send %a {to = !dist.tensor<4xf32, @m[pp = 1], [_]>} : !dist.tensor<4xf32, @m[pp = 0], [_]>
  func.return
}

// -----

dist.mesh @m = <mb = 2>
func.func private @stage0.forward(%x: !dist.tensor<4xf32, @m, [mb]>) -> !dist.tensor<4xf32, @m, [mb]> {
  func.return %x : !dist.tensor<4xf32, @m, [mb]>
}
func.func private @stage0.backward(%x: !dist.tensor<4xf32, @m, [mb]>) {
  func.return
}
func.func private @microbatch(%x: !dist.tensor<4xf32, @m, [mb]>) {
  %y = func.call @stage0.forward(%x) : (!dist.tensor<4xf32, @m, [mb]>) -> !dist.tensor<4xf32, @m, [mb]>
  func.call @stage0.backward(%y) : (!dist.tensor<4xf32, @m, [mb]>) -> ()
  func.return
}
func.func @backward_too_early(%x: !dist.tensor<4xf32, @m, [_]>) {
  // expected-error @+1 {{the schedule would deadlock: 0B1 comes before @stage0.forward of its microbatch}}
  dist.schedule(%x) {body = @microbatch, calls = "0F0 0B1 0F1 0B0"}
  func.return
}

// -----

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<2x2x4x8xf32, @m, [dp, _, _, _]>
!heads = !dist.tensor<2x2x4x8xf32, @m, [_, dp, _, _]>
func.func @one_mask_on_other_shards(%x: !rows, %y: !heads, %lse: !dist.tensor<2x2x4xf32, @m, [_, dp, _]>) {
  %out, %sums = aten.attention(%x, %x, %x) {dropout_p = 0.5, site = 0} : !rows, !dist.tensor<2x2x4xf32, @m, [dp, _, _]>
  // expected-error @+1 {{repeats the mask of site 0 on other shards}}
  %dq, %dk, %dv = aten.attention_backward(%y, %y, %y, %y, %y, %lse) {dropout_p = 0.5, site = 0} : !heads, !heads, !heads
  func.return
}

// -----

dist.mesh @m = <tp = 2>
!partial = !dist.tensor<4xf32, @m, [_], partial<sum: tp>>
dist.state @total buffer : !dist.tensor<4xf32, @m, [_]>
func.func @startup() {
  %total = dist.given @total
  dist.persist %total as @total
  func.return
}
func.func @partial_is_stored(%p: !partial) {
  // expected-error @+1 {{a partial value, [_], partial<sum: tp>, is written to @total; reshard it to [_] first}}
  dist.store %p to @total
  func.return
}
