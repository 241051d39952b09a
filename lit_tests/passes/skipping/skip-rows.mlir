// RUN: shardir-opt %s --split-input-file --skip-rows | filecheck %s

// A head runs on the rows that have a label, and its gradient sums over just those.
// CHECK:       dist.symbol rows0 {example = 16, min = 2}
// CHECK-LABEL: func.func @rows.plan(
// CHECK:       %[[LABELLED:.*]] = rows.nonzero(%labels) {start = 0, zero = -100, negated = false}
// CHECK:       rows.balance(%[[LABELLED]]) {parts = 2,
// CHECK-SAME:  moves = "freely"
// CHECK-LABEL: func.func @main(
// CHECK-SAME:  %ids: !dist.tensor<4x8xi64, @m, [_, _]>
// CHECK-SAME:  !dist.tensor<2 x rows0 x i64, @m, [dp, _]>
// CHECK:       aten.take_rows
// CHECK:       aten.embedding({{.*}}) : !dist.tensor<1 x 2*rows0 x 16 x f32>
// CHECK:       aten.mm({{.*}}) : !dist.tensor<2*rows0 x 64 x f32>
// CHECK:       aten.nll_loss_forward
// CHECK:       aten.masked_fill
// CHECK:       aten.sum({{.*}}) : tensor<f32>
dist.mesh @m = <dp = 2>
dist.state @table parameter : tensor<64x16xf32>
dist.state @head parameter : tensor<16x64xf32>
!tokens = !dist.tensor<4x8xi64, @m, [dp, _]>
func.func @startup() {
  %table = aten.randn() : tensor<64x16xf32>
  dist.persist %table as @table
  %head = aten.randn() : tensor<16x64xf32>
  dist.persist %head as @head
  func.return
}
func.func @main(%ids: !tokens, %labels: !tokens) -> tensor<f32> {
  %table = dist.load @table
  %head = dist.load @head
  %x = aten.embedding(%table, %ids) : tensor<4x8x16xf32>
  %rows = aten.view(%x) : tensor<32x16xf32>
  %logits = aten.mm(%rows, %head) : tensor<32x64xf32>
  %targets = aten.view(%labels) : tensor<32xi64>
  %losses, %0 = aten.nll_loss_forward(%logits, %targets) {reduction = 0, ignore_index = -100, weight = none} : tensor<32xf32>, tensor<f32>
  %loss = aten.sum(%losses) : tensor<f32>
  func.return %loss : tensor<f32>
}

// -----

// The keys of the needed queries are needed too. Equal prefixes share their rows before the attention's end.
// CHECK-LABEL: func.func @rows.plan(
// CHECK:       %[[QUERIES:.*]] = rows.nonzero(%weights)
// CHECK:       %[[KEYS:.*]] = rows.reach(%[[QUERIES]], {{.*}}) {is_self = true, is_causal = true, is_finite = false}
// CHECK:       rows.prefixes(%[[KEYS]], {{.*}}, %ids) {is_causal = true}
// CHECK:       rows.branches
// CHECK-LABEL: func.func @main(
// CHECK:       aten.attention({{.*}}) {is_causal = true, attn_mask = none, compare = ["eq", "ge"], isolate = true} : !dist.tensor<1 x 1 x rows0 x 16 x f32>
// CHECK:       aten.take_rows({{.*}}) : !dist.tensor<1 x rows1 x 16 x f32>
// CHECK:       aten.mm({{.*}}) : !dist.tensor<rows1 x 1 x f32>
dist.mesh @m = <dp = 1>
func.func @main(%ids: tensor<4x8xi64>, %weights: tensor<4x8xf32>) -> tensor<f32> {
  %table = aten.randn() : tensor<64x16xf32>
  %head = aten.randn() : tensor<16x1xf32>
  %x = aten.embedding(%table, %ids) : tensor<4x8x16xf32>
  %q = aten.view(%x) : tensor<4x1x8x16xf32>
  %out, %lse = aten.attention(%q, %q, %q) {is_causal = true} : tensor<4x1x8x16xf32>, tensor<4x1x8xf32>
  %rows = aten.view(%out) : tensor<32x16xf32>
  %scores = aten.mm(%rows, %head) : tensor<32x1xf32>
  %by_example = aten.view(%scores) : tensor<4x8xf32>
  %weighted = aten.mul(%by_example, %weights) : tensor<4x8xf32>
  %loss = aten.sum(%weighted) : tensor<f32>
  func.return %loss : tensor<f32>
}

// -----

// An op that mixes positions runs on whole examples, and only those with a weight.
// CHECK:       shardir.rows_kept = ["aten.cumsum ({{.*}}) reads every position"]
// CHECK:       rows.any
// CHECK-LABEL: func.func @main(
// CHECK:       aten.mm({{.*}}) : !dist.tensor<8*examples0 x 1 x f32>
// CHECK:       aten.cumsum({{.*}}) {dim = 1} : !dist.tensor<examples0 x 8 x f32>
dist.mesh @m = <dp = 1>
func.func @main(%x: tensor<4x8x16xf32>, %weights: tensor<4x8xf32>) -> tensor<f32> {
  %head = aten.randn() : tensor<16x1xf32>
  %rows = aten.view(%x) : tensor<32x16xf32>
  %scores = aten.mm(%rows, %head) : tensor<32x1xf32>
  %by_example = aten.view(%scores) : tensor<4x8xf32>
  %totals = aten.cumsum(%by_example) {dim = 1} : tensor<4x8xf32>
  %weighted = aten.mul(%totals, %weights) : tensor<4x8xf32>
  %loss = aten.sum(%weighted) : tensor<f32>
  func.return %loss : tensor<f32>
}

// -----

// A result that has every row leaves nothing to skip.
// CHECK:       shardir.rows_kept = ["an output has a value at every position"]
// CHECK-NOT:   rows.
// CHECK:       aten.mm({{.*}}) : tensor<32x4xf32>
dist.mesh @m = <dp = 2>
func.func @main(%x: tensor<4x8x16xf32>) -> tensor<32x4xf32> {
  %head = aten.randn() : tensor<16x4xf32>
  %rows = aten.view(%x) : tensor<32x16xf32>
  %scores = aten.mm(%rows, %head) : tensor<32x4xf32>
  func.return %scores : tensor<32x4xf32>
}
