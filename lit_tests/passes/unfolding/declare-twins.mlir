// RUN: shardir-opt %s -p 'propagate,insert-reshards,startup-reshard,declare-twins' | filecheck %s

// Every layer's state gets the layout of the one that stands for it.
// CHECK:      dist.state @l.0.w parameter : !dist.tensor<4x4xf32, @m, [_, dp]>
// CHECK-NEXT: dist.state @l.1.w parameter : !dist.tensor<4x4xf32, @m, [_, dp]>
// CHECK-NEXT: dist.state @l.2.w parameter : !dist.tensor<4x4xf32, @m, [_, dp]>

// The next repeat takes its input as the first one did, so the result is resharded to that.
// CHECK:      %[[WHOLE:.+]] = dist.reshard %y : !dist.tensor<4x4xf32, @m, [_, _]>
// CHECK-NEXT: dist.carry_out(%[[WHOLE]])
dist.mesh @m = <dp = 2>
dist.state @l.0.w parameter : !dist.tensor<4x4xf32, @m, [_, dp]> {pinned = true}
dist.stack @s {repeats = [["l.0"], ["l.1"], ["l.2"]]}

func.func @step(%first: tensor<4x4xf32>) -> tensor<4x4xf32> {
  dist.loop_begin() {stack = @s}
  %x = dist.carry_in(%first) {stack = @s, slot = 0} : tensor<4x4xf32>
  %w = dist.load @l.0.w
  %y = aten.mm(%x, %w) : tensor<4x4xf32>
  dist.carry_out(%y) {stack = @s, slot = 0}
  dist.loop_end() {stack = @s}
  %last = dist.collect(%y) {stack = @s, repeats = [2]} : tensor<4x4xf32>
  func.return %last : tensor<4x4xf32>
}
