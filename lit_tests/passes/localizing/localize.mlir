// RUN: shardir-opt %s --split-input-file --localize="rank=0" | filecheck %s --check-prefix=FIRST
// RUN: shardir-opt %s --split-input-file --localize="rank=3" | filecheck %s --check-prefix=LAST

// Three rows on four ranks: the last rank reduces nothing, and contributes the identity.
dist.mesh @m = <dp = 4>
func.func @empty_shard(%x: !dist.tensor<3x2xf32, @m, [dp, _]>) -> !dist.tensor<2xf32, @m, [_]> {
  %p = aten.amax(%x) {dim = [0], keepdim = false} : !dist.tensor<2xf32, @m, [_], partial<max: dp>>
  %y = dist.all_reduce %p over dp : !dist.tensor<2xf32, @m, [_]>
  func.return %y : !dist.tensor<2xf32, @m, [_]>
}
// FIRST-LABEL: @empty_shard(%x: tensor<1x2xf32>)
// FIRST-NEXT:    %p = aten.amax(%x)
// LAST-LABEL:  @empty_shard(%x: tensor<0x2xf32>)
// LAST-NEXT:     %p = aten.full() {fill_value = 0xFFF0000000000000 : f64} : tensor<2xf32>
// LAST-NEXT:     %y = dist.all_reduce %p over dp {layouts =

// -----

dist.mesh @m = <dp = 2, tp = 2>
func.func @positions_and_streams() -> (!dist.tensor<5xi64, @m, [tp]>, !dist.tensor<4xf32, @m, [_]>) {
  %i = aten.arange() {start = 0, end = 5, step = 1} : !dist.tensor<5xi64, @m, [tp]>
  %shared = aten.rand() : !dist.tensor<4xf32, @m, [_]>
  %own = aten.rand() : !dist.tensor<4xf32, @m, [dp]>
  func.return %i, %shared : !dist.tensor<5xi64, @m, [tp]>, !dist.tensor<4xf32, @m, [_]>
}
// FIRST-LABEL: @positions_and_streams
// FIRST:         %shared = aten.rand() {stream = 0} : tensor<4xf32>
// FIRST-NEXT:    %own = aten.rand() {stream = 3} : tensor<2xf32>
// LAST-LABEL:  @positions_and_streams
// LAST-NEXT:     aten.arange() {start = 3, end = 5
// LAST:          %shared = aten.rand() {stream = 0} : tensor<4xf32>
// LAST-NEXT:     %own = aten.rand() {stream = 6} : tensor<2xf32>

// -----

dist.mesh @m = <pp = 4>
func.func @other_stages_are_dropped(%x: !dist.tensor<4xf32, @m[pp = 0], [_]>) -> !dist.tensor<4xf32, @m[pp = 3], [_]> {
  %a = aten.relu(%x) : !dist.tensor<4xf32, @m[pp = 0], [_]>
  %s = dist.send %a {to = !dist.tensor<4xf32, @m[pp = 3], [_]>} : !dist.tensor<4xf32, @m[pp = 0], [_]>
  %b = dist.recv %s : !dist.tensor<4xf32, @m[pp = 3], [_]>
  %c = aten.tanh(%b) : !dist.tensor<4xf32, @m[pp = 3], [_]>
  func.return %c : !dist.tensor<4xf32, @m[pp = 3], [_]>
}
// FIRST-LABEL: @other_stages_are_dropped(%x: tensor<4xf32>) -> tensor<0xf32>
// FIRST-NEXT:    aten.relu
// FIRST-NEXT:    dist.send
// FIRST-NEXT:    aten.full
// LAST-LABEL:  @other_stages_are_dropped(%x: tensor<0xf32>) -> tensor<4xf32>
// LAST-NEXT:     dist.recv
// LAST-NEXT:     aten.tanh

// -----

// Microbatches of 2, 2 and 1 rows. The first starts the total, and the others add to it.
dist.mesh @m = <dp = 4, mb = 3>
func.func private @stage0.forward(%x: !dist.tensor<5xf32, @m, [mb]>) -> !dist.tensor<f32, @m, [], partial<sum: mb>> {
  %s = aten.sum(%x) {dim = [0], keepdim = false} : !dist.tensor<f32, @m, [], partial<sum: mb>>
  func.return %s : !dist.tensor<f32, @m, [], partial<sum: mb>>
}
func.func private @microbatch(%x: !dist.tensor<5xf32, @m, [mb]>) -> !dist.tensor<f32, @m, [], partial<sum: mb>> {
  %s = func.call @stage0.forward(%x) : (!dist.tensor<5xf32, @m, [mb]>) -> !dist.tensor<f32, @m, [], partial<sum: mb>>
  func.return %s : !dist.tensor<f32, @m, [], partial<sum: mb>>
}
func.func @uneven_microbatches(%x: !dist.tensor<5xf32, @m, [_]>) -> !dist.tensor<f32, @m, []> {
  %s = dist.schedule(%x) {body = @microbatch, calls = "0F0 0F1 0F2"} : !dist.tensor<f32, @m, []>
  func.return %s : !dist.tensor<f32, @m, []>
}
// FIRST-LABEL: @stage0.forward(%x: tensor<2xf32>)
// FIRST:       @stage0.forward.1(%x: tensor<2xf32>, %s: tensor<f32>)
// FIRST:         aten.add(%s,
// FIRST:       @stage0.forward.2(%x: tensor<1xf32>, %s: tensor<f32>)
// FIRST:       @uneven_microbatches
// FIRST:         aten.slice(%x) {dim = 0, start = 4, end = 5, step = 1}
// FIRST-NEXT:    func.call @stage0.forward.2({{.*}}) {microbatch = 2
