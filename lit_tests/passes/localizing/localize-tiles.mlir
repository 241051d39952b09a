// RUN: shardir-opt %s --localize=rank=1 | filecheck %s

// The first tile begins the sum, in fp32, and the others add to it. Each takes its rows of the rank's own shard.
// CHECK-LABEL: func.func private @main.tile0.first
// CHECK:       aten.to({{.*}}) : tensor<f32>
// CHECK-LABEL: func.func private @main.tile0(
// CHECK:       aten.add({{.*}}) : tensor<f32>
// CHECK-LABEL: func.func @main(%x: tensor<4x8xbf16>)
// CHECK:       aten.slice({{.*}}) {dim = 1, start = 0, end = 2, step = 1}
// CHECK:       %[[SUM:.*]], %{{.*}} = func.call @main.tile0.first
// CHECK:       aten.slice({{.*}}) {dim = 1, start = 2, end = 4, step = 1}
// CHECK:       func.call @main.tile0(%{{.*}}, %[[SUM]])
// CHECK:       aten.to({{.*}}) : tensor<bf16>
// CHECK:       aten.cat
dist.mesh @m = <dp = 2>
!sum = !dist.tensor<bf16, @m, [], partial<sum: dp>>
!rows = !dist.tensor<8x8xbf16, @m, [dp, _]>
!tile = !dist.tensor<4x8xbf16, @m, [dp, _]>
func.func @main(%x: !rows) -> (!sum, !rows) {
  %sum, %y = dist.tiles(%x) {body = @tile0, count = 2, rows = 4, tile = 2, cut = [[0, 2]], joined = [[], [0, 2]]} : !sum, !rows
  func.return %sum, %y : !sum, !rows
}
func.func private @tile0(%x: !tile) -> (!sum, !tile) {
  %y = aten.exp(%x) : !tile
  %sum = aten.sum(%y) {dim = [0, 1], keepdim = false} : !sum
  func.return %sum, %y : !sum, !tile
}
