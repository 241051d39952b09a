// RUN: shardir-opt %s --recompute | filecheck %s
// RUN: shardir-opt %s --auto-parallel=zero=3 | filecheck %s --check-prefix=ZERO

// With no module to recompute, the backward phase still unpacks the weight for itself.
// CHECK:      %w = aten.dequantize_4bit(%packed, %absmax)
// CHECK:      %[[AGAIN:.*]] = aten.dequantize_4bit(%packed, %absmax) {{.*}}backward
// CHECK-NEXT: %dx = aten.mm(%y, %[[AGAIN]])

// ZERO-NOT: dist.all_gather {{.*}}128x128xf32
// ZERO:     dist.all_gather {{.*}}128x64xui8
// ZERO-NOT: dist.all_gather {{.*}}128x128xf32

dist.mesh @m = <dp = 2>
dist.state @w parameter : tensor<128x64xui8>
dist.state @w.absmax parameter : tensor<128x2xf32>

func.func @startup() {
  %given0 = dist.given @w : tensor<128x64xui8>
  dist.persist %given0 as @w
  %given1 = dist.given @w.absmax : tensor<128x2xf32>
  dist.persist %given1 as @w.absmax
  func.return
}

func.func @main(%x: !dist.tensor<4096x128xf32, @m, [dp, _]>) -> tensor<4096x128xf32> {
  %packed = dist.load @w
  %absmax = dist.load @w.absmax
  %w = aten.dequantize_4bit(%packed, %absmax) {blocksize = 64, quant_type = "nf4"} : tensor<128x128xf32>
  %y = aten.mm(%x, %w) : tensor<4096x128xf32>
  %dx = aten.mm(%y, %w) {origin = #dist.origin<backward>} : tensor<4096x128xf32>
  func.return %dx : tensor<4096x128xf32>
}
