// RUN: shardir-opt %s --plan=plan=megatron | filecheck %s --check-prefix=HINTS
// RUN: shardir-opt %s --plan | filecheck %s --check-prefix=ROOMY
// RUN: shardir-opt %s --plan=memory_limit=100000 | filecheck %s --check-prefix=TIGHT
// RUN: not shardir-opt %s --plan=memory_limit=1000 2>&1 | filecheck %s --check-prefix=NONE

// HINTS: dist.state @up {{.*}}hint = {dim = 1
// HINTS: dist.state @down {{.*}}hint = {dim = 0

// A collective costs more than these small products save.
// ROOMY: dist.state @up parameter : !dist.tensor<64x256xf32, @m, [_, _]>
// ROOMY: dist.state @down parameter : !dist.tensor<256x64xf32, @m, [_, _]>

// TIGHT: dist.state @up parameter : !dist.tensor<64x256xf32, @m, [_, tp]>
// TIGHT: dist.state @down parameter : !dist.tensor<256x64xf32, @m, [tp, _]>

// NONE: no plan fits memory_limit=1,000 bytes: the least possible is {{.*}} What would help

dist.mesh @m = <tp = 2>
dist.state @up parameter : tensor<64x256xf32>
dist.state @down parameter : tensor<256x64xf32>

func.func @startup() {
  %up = dist.given @up
  %down = dist.given @down
  dist.persist %up as @up
  dist.persist %down as @down
  func.return
}

func.func @step(%x: !dist.tensor<8x64xf32, @m, [_, _]>) -> tensor<8x64xf32> {
  %up = dist.load @up
  %down = dist.load @down
  %h = aten.mm(%x, %up) : tensor<8x256xf32>
  %a = aten.relu(%h) : tensor<8x256xf32>
  %y = aten.mm(%a, %down) : tensor<8x64xf32>
  func.return %y : tensor<8x64xf32>
}
