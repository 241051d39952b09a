// RUN: shardir-opt %s --plan=memory_limit=8MB | filecheck %s --check-prefix=ROOMY
// RUN: shardir-opt %s --plan=memory_limit=4MB | filecheck %s --check-prefix=TIGHT
// RUN: shardir-opt %s --plan=memory_limit=2MB | filecheck %s --check-prefix=TIGHTEST
// RUN: not shardir-opt %s --plan=plan=best 2>&1 | filecheck %s --check-prefix=UNKNOWN

// ZeRO is off until memory needs it, and then has the lowest stage that fits.
// ROOMY-NOT: shardir.zero
// TIGHT: shardir.zero = 1
// TIGHTEST: shardir.zero = 3

// UNKNOWN: error: {{.*}}'best'

dist.mesh @m = <dp = 8>
dist.state @w parameter : tensor<1024x512xbf16>
func.func @startup() {
  %w = dist.given @w
  dist.persist %w as @w
  func.return
}
func.func @step(%x: !dist.tensor<8x1024xbf16, @m, [dp, _]>, %lr: f64) {
  %w = dist.load @w
  %y = aten.mm(%x, %w) : tensor<8x512xbf16>
  %xt = aten.permute(%x) {dims = [1, 0], origin = #dist.origin<backward>} : tensor<1024x8xbf16>
  %grad = aten.mm(%xt, %y) {origin = #dist.origin<backward>} : tensor<1024x512xbf16>
  %next = optim.sgd(%w, %grad, %lr) {origin = #dist.origin<update>} : tensor<1024x512xbf16>
  dist.store %next to @w
  func.return
}
