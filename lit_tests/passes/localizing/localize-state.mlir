// RUN: shardir-opt %s --split-input-file --verify-diagnostics --localize=rank=1 | filecheck %s
// RUN: not shardir-opt %s --split-input-file --localize=rank=1 --localize=rank=0 2>&1 | filecheck %s --check-prefix=TWICE

// A state that the rank holds keeps its dist type, and so does a function. Another stage's state is dropped.
// CHECK-NOT:  dist.state @elsewhere
// CHECK:      dist.state @here parameter : tensor<2xf32> {layouts = [!dist.tensor<5xf32, @m[pp = 0], [tp]>]}
// CHECK:      @step() -> tensor<2xf32> attributes {layouts = [!dist.tensor<5xf32, @m[pp = 0], [tp]>]}
// TWICE: the program is already that of rank 1, so it cannot become rank 0's
dist.mesh @m = <pp = 2, tp = 2>
!here = !dist.tensor<5xf32, @m[pp = 0], [tp]>
dist.state @elsewhere parameter : !dist.tensor<5xf32, @m[pp = 1], [tp]>
dist.state @here parameter : !here
func.func @startup() {
  %elsewhere = dist.given @elsewhere
  %here = dist.given @here
  dist.persist %elsewhere as @elsewhere
  dist.persist %here as @here
  func.return
}
func.func @step() -> !here {
  %here = dist.load @here
  func.return %here : !here
}

// -----

dist.mesh @m = <tp = 2>
func.func @reshards_remain(%x: !dist.tensor<4xf32, @m, [tp]>) {
  // expected-error @+1 {{dist.reshard has no local form; run lower-reshard first}}
  %y = dist.reshard %x : !dist.tensor<4xf32, @m, [_]>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @layouts_break_a_rule(%x: !dist.tensor<4xf32, @m, [tp]>) -> !dist.tensor<f32, @m, []> {
  // expected-error @+1 {{run insert-reshards first}}
  %y = aten.sum(%x) : !dist.tensor<f32, @m, []>
  func.return %y : !dist.tensor<f32, @m, []>
}
