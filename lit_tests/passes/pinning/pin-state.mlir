// RUN: shardir-opt %s --auto-parallel=zero=1 | not shardir-opt --pin-state 2>&1 | filecheck %s --check-prefix=LATE
// RUN: shardir-opt %s --propagate --master-weights=zero=1 -o %t
// RUN: shardir-opt %t --pin-state='layouts="w=[_, _] on [pp = 1]","absent=[dp]"' | filecheck %s --check-prefix=NEW
// RUN: shardir-opt %t --pin-state='layouts="w=[_, _] on [pp = 1]"' | shardir-opt --auto-parallel | filecheck %s --check-prefix=PLACED
// RUN: shardir-opt %t --pin-state='layouts="w=[_, _]","w.master=[_, dp]","b=[_]"' --auto-parallel | filecheck %s --check-prefix=ALL
// RUN: not shardir-opt %t --pin-state=layouts=w 2>&1 | filecheck %s --check-prefix=SPELLING
// RUN: not shardir-opt %t --pin-state='layouts="w=[dp]"' 2>&1 | filecheck %s --check-prefix=RANK
// RUN: not shardir-opt %t --pin-state='layouts="b=[_], partial<sum: dp>"' 2>&1 | filecheck %s --check-prefix=PARTIAL

// The pinned parameter loses its initializer. Its new master weight starts from the value that it has now.
// NEW:      dist.state @w parameter : !dist.tensor<16x4xbf16, @m[pp = 1], [_, _]> {pinned = true}
// NEW:      func.func @startup
// NEW-NEXT:   %[[W:.*]] = dist.given @w : !dist.tensor<16x4xbf16, @m[pp = 1], [_, _]>
// NEW-NEXT:   %[[WIDE:.*]] = aten.to(%[[W]]) {{.*}}16x4xf32
// NEW-NEXT:   dist.persist %[[WIDE]] as @w.master
// NEW-NEXT:   %zeros = aten.full
// NEW-NEXT:   dist.persist %zeros as @b
// NEW-NEXT:   func.return

// New state takes its ZeRO split, and its parameter's stage.
// PLACED: dist.state @w.master master of @w : !dist.tensor<16x4xf32, @m[pp = 1], [dp, _]>

// Pinned state stays as it is, though the passes would have split it by rows and put it on one stage.
// ALL:      dist.state @w parameter : !dist.tensor<16x4xbf16, @m, [_, _]> {pinned = true}
// ALL-NEXT: dist.state @w.master master of @w : !dist.tensor<16x4xf32, @m, [_, dp]> {pinned = true}
// ALL:      func.func @startup
// ALL-NEXT:   func.return

// LATE:     error: the program is compiled already, so its state cannot be pinned
// SPELLING: error: bad pin 'w'; expected a state's name and its layout
// RANK:     error: bad layout '[dp]': the layout has 1 dims, but the tensor [16, 4] has rank 2
// PARTIAL:  error: state cannot be partial, but @b is pinned to [_], partial<sum: dp>

dist.mesh @m = <pp = 2, dp = 2>
dist.state @w parameter : tensor<16x4xbf16>
dist.state @b parameter : tensor<4xbf16>

func.func @startup() {
  %init = aten.randn() {replicated = true} : tensor<16x4xf32>
  %low = aten.to(%init) : tensor<16x4xbf16>
  dist.persist %low as @w
  %zeros = aten.full() {fill_value = 0} : tensor<4xbf16>
  dist.persist %zeros as @b
  func.return
}

func.func @step(%x: !dist.tensor<8x16xbf16, @m, [dp, _]>, %lr: f64) {
  %w = dist.load @w
  %b = dist.load @b
  %h = aten.mm(%x, %w) {origin = #dist.origin<forward "0">} : tensor<8x4xbf16>
  %y = aten.add(%h, %b) {origin = #dist.origin<forward "1">} : tensor<8x4xbf16>
  %xt = aten.permute(%x) {dims = [1, 0], origin = #dist.origin<backward "0">} : tensor<16x8xbf16>
  %grad = aten.mm(%xt, %y) {origin = #dist.origin<backward "0">} : tensor<16x4xbf16>
  %next = optim.sgd(%w, %grad, %lr) {origin = #dist.origin<update>} : tensor<16x4xbf16>
  dist.store %next to @w
  func.return
}
