// RUN: shardir-opt %s --pin-plan='layouts="w=[dp, tp] on [pp = 1]","v=[_, dp]","w.exp_avg=[dp, tp]"' | filecheck %s
// RUN: sed 's/zero = 3/zero = 1/' %s | shardir-opt --pin-plan='layouts="w=[dp, tp]"' | filecheck %s --check-prefix=ONE
// RUN: not shardir-opt %s --pin-plan='layouts="w=[_, _] on [pp = 2]"' 2>&1 | filecheck %s --check-prefix=OUTSIDE

// The stage and ZeRO's split are taken off, and the pin replaces the hint.
// CHECK:      dist.state @w parameter : !dist.tensor<16x4xf32, @m, [_, tp]>{{$}}
// ZeRO would have split the rows, so this split is the user's.
// CHECK-NEXT: dist.state @v parameter : !dist.tensor<16x4xf32, @m, [_, dp]>
// CHECK-NEXT: dist.state @w.exp_avg moment of @w : tensor<16x4xf32>
// CHECK:      dist.load @w : !dist.tensor<16x4xf32, @m, [_, tp]>

// Below stage 3, ZeRO splits no parameter.
// ONE: dist.state @w parameter : !dist.tensor<16x4xf32, @m, [dp, tp]>

// OUTSIDE: pp = 2 is outside the mesh

builtin.module attributes {shardir.zero = 3} {
  dist.mesh @m = <pp = 2, dp = 2, tp = 2>
  dist.state @w parameter : tensor<16x4xf32> {hint = {dim = 0, axis = "tp"}}
  dist.state @v parameter : tensor<16x4xf32>
  dist.state @w.exp_avg moment of @w : tensor<16x4xf32>

  func.func @startup() {
    %zeros = aten.full() {fill_value = 0} : tensor<16x4xf32>
    dist.persist %zeros as @w
    dist.persist %zeros as @v
    dist.persist %zeros as @w.exp_avg
    func.return
  }

  func.func @step() {
    %w = dist.load @w
    func.return
  }
}
