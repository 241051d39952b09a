// RUN: shardir-opt %s --propagate --insert-reshards --tile --verify-sharding | filecheck %s
// RUN: shardir-opt %s --propagate --insert-reshards --tile=tiles=2 | filecheck %s --check-prefix=GIVEN

// One device would need 8 tiles, so each of two ranks needs 4. The option overrules the default.
// CHECK: dist.tiles(%x, %w) {body = @tile0, count = 4,
// GIVEN: dist.tiles(%x, %w) {body = @tile0, count = 2,
builtin.module attributes {shardir.default_tiles = ["head:8"]} {
  dist.mesh @m = <dp = 2>
  func.func @ranks_divide_the_default(%x: !dist.tensor<80x2xf32, @m, [dp, _]>, %w: !dist.tensor<2x32xf32, @m, [_, _]>)
      -> tensor<f32> {
    %y = aten.mm(%x, %w) {origin = #dist.origin<forward "head">} : tensor<80x32xf32>
    %e = aten.exp(%y) : tensor<80x32xf32>
    %loss = aten.sum(%e) {dim = [0, 1], keepdim = false} : tensor<f32>
    func.return %loss : tensor<f32>
  }
}
