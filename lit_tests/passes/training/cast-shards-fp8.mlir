// RUN: shardir-opt %s --propagate --master-weights=zero=3 --cast-shards --insert-reshards --lower-reshard | filecheck %s

// The scale comes from all the shards, and only fp8 is gathered.
// CHECK: %largest = aten.max({{.*}} partial<max: dp>
// CHECK: dist.all_reduce %largest
// CHECK: %low = aten.to({{.*}} !dist.tensor<16x16xf8E4M3FN, @m, [dp, _]>
// CHECK: dist.all_gather %low

dist.mesh @m = <dp = 2>
dist.state @w parameter : tensor<16x16xf32>

func.func @startup() {
  %given0 = dist.given @w : tensor<16x16xf32>
  dist.persist %given0 as @w
  func.return
}

func.func @main(%x: !dist.tensor<64x16xf8E4M3FN, @m, [dp, _]>, %scale: tensor<f32>) -> tensor<64x16xbf16> {
  %w = dist.load @w
  %sizes = aten.abs(%w) : tensor<16x16xf32>
  %largest = aten.max(%sizes) : tensor<f32>
  %scaled = aten.div(%w, %largest) : tensor<16x16xf32>
  %low = aten.to(%scaled) : tensor<16x16xf8E4M3FN>
  %y = aten._scaled_mm(%x, %low, %scale, %largest) : tensor<64x16xbf16>
  func.return %y : tensor<64x16xbf16>
}
