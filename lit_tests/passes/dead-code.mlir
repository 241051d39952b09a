// RUN: shardir-opt %s --split-input-file --dead-code | filecheck %s

dist.mesh @m = <dp = 2>

// CHECK-LABEL: @a_chain_of_unused_ops_goes
// CHECK-NEXT:    %used = aten.neg(%x)
// CHECK-NEXT:    func.return %used
func.func @a_chain_of_unused_ops_goes(%x: tensor<4xf32>) -> tensor<4xf32> {
  %used = aten.neg(%x) : tensor<4xf32>
  %a = aten.exp(%used) : tensor<4xf32>
  %b = aten.call(%a) {target = "mylib.norm.default"} : tensor<4xf32>
  func.return %used : tensor<4xf32>
}

// CHECK-LABEL: @one_used_result_keeps_its_op
// CHECK-NEXT:    aten.call
func.func @one_used_result_keeps_its_op(%x: tensor<4xf32>) -> tensor<4xf32> {
  %a, %b = aten.call(%x) {target = "mylib.pair.default"} : tensor<4xf32>, tensor<4xf32>
  func.return %b : tensor<4xf32>
}

// CHECK-LABEL: @only_a_random_op_on_the_shared_generator_stays
// CHECK-NEXT:    %shared = aten.randn()
// CHECK-NEXT:    %custom = aten.call()
// CHECK-NEXT:    func.return
func.func @only_a_random_op_on_the_shared_generator_stays() {
  %own = aten.randn() {site = 0} : tensor<4xf32>
  %shared = aten.randn() {site = 1, replicated = true} : tensor<4xf32>
  %custom = aten.call() {target = "mylib.noise.default", random = true, replicated = true} : tensor<4xf32>
  %plain = aten.call() {target = "mylib.table.default", replicated = true} : tensor<4xf32>
  func.return
}

// CHECK-LABEL: @all_ranks_drop_unused_communication
// CHECK-NEXT:    func.return
func.func @all_ranks_drop_unused_communication(%x: !dist.tensor<4xf32, @m, [dp]>) {
  %a = dist.reshard %x : !dist.tensor<4xf32, @m, [_]>
  %b = dist.all_gather %x {async = true} : !dist.tensor<4xf32, @m, [_]>
  %c = dist.wait %b : !dist.tensor<4xf32, @m, [_]>
  func.return
}

// -----

dist.mesh @m = <dp = 2>
dist.state @w parameter : tensor<4xf32>

// CHECK-LABEL: @startup
// CHECK-NEXT:    %w = dist.given @w
// CHECK-NEXT:    dist.persist %w as @w
func.func @startup() {
  %unused = dist.given @w
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}

// CHECK-LABEL: @writes_to_state_stay_and_reads_go
// CHECK-NEXT:    dist.store %x to @w
// CHECK-NEXT:    func.return
func.func @writes_to_state_stay_and_reads_go(%x: tensor<4xf32>, %lr: f64) {
  %w = dist.load @w
  %next = optim.sgd(%w, %x, %lr) : tensor<4xf32>
  dist.store %x to @w
  func.return
}

// -----

// CHECK-LABEL: @one_rank_keeps_what_others_wait_for
// CHECK-NEXT:    dist.all_gather
// CHECK-NEXT:    func.return
builtin.module attributes {shardir.rank = 0} {
  dist.mesh @m = <dp = 2>
  func.func @one_rank_keeps_what_others_wait_for(%x: tensor<2xf32>) {
    %a = dist.all_gather %x {layouts = [!dist.tensor<4xf32, @m, [dp]>, !dist.tensor<4xf32, @m, [_]>]} : tensor<4xf32>
    %b = aten.neg(%a) : tensor<4xf32>
    func.return
  }
}
