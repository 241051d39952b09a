// RUN: shardir-opt %s --split-input-file --plan | filecheck %s

// CHECK: dist.state @table {{.*}}hint = {dim = 0, axis = "tp"}, why = "megatron: split by vocabulary"
// CHECK: dist.state @head {{.*}}hint = {dim = 1, axis = "tp"}, why = "megatron: split by vocabulary"
builtin.module attributes {shardir.plan = "megatron"} {
  dist.mesh @m = <tp = 2>
  dist.state @table parameter : tensor<10x4xf32>
  dist.state @head parameter : tensor<4x10xf32>
  func.func @startup() {
    %table = dist.given @table
    %head = dist.given @head
    dist.persist %table as @table
    dist.persist %head as @head
    func.return
  }
  func.func @by_vocabulary(%ids: tensor<3xi64>) -> tensor<3x10xf32> {
    %table = dist.load @table
    %head = dist.load @head
    %h = aten.embedding(%table, %ids) {padding_idx = -1} : tensor<3x4xf32>
    %normed = aten._softmax(%h) {dim = 1, half_to_float = false} : tensor<3x4xf32>
    %logits = aten.mm(%normed, %head) : tensor<3x10xf32>
    func.return %logits : tensor<3x10xf32>
  }
}

// -----

// The planner would not split a weight this small.
// CHECK:       dist.state @written parameter : !dist.tensor<4x4xf32, @m, [tp, _]>
// CHECK-NEXT:  dist.state @open parameter : !dist.tensor<4x4xf32, @m,
// CHECK-LABEL: @auto_keeps_written_layouts
builtin.module attributes {shardir.plan = "auto"} {
  dist.mesh @m = <tp = 2>
  dist.state @written parameter : !dist.tensor<4x4xf32, @m, [tp, _]>
  dist.state @open parameter : tensor<4x4xf32>
  func.func @startup() {
    %zeros = aten.full() {fill_value = 0} : tensor<4x4xf32>
    dist.persist %zeros as @written
    dist.persist %zeros as @open
    func.return
  }
  func.func @auto_keeps_written_layouts() -> tensor<4x4xf32> {
    %written = dist.load @written
    %open = dist.load @open
    %y = aten.mm(%written, %open) : tensor<4x4xf32>
    func.return %y : tensor<4x4xf32>
  }
}

// -----

// CHECK:       dist.state @open parameter : tensor<4x4xf32>
// CHECK-LABEL: @a_split_program_is_left_to_propagate
dist.mesh @m = <tp = 2>
dist.state @open parameter : tensor<4x4xf32>
func.func @startup() {
  %open = dist.given @open
  dist.persist %open as @open
  func.return
}
func.func @a_split_program_is_left_to_propagate(%x: !dist.tensor<4x4xf32, @m, [_, tp]>) -> tensor<4x4xf32> {
  %open = dist.load @open
  %y = aten.mm(%x, %open) : tensor<4x4xf32>
  func.return %y : tensor<4x4xf32>
}
