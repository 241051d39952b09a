// RUN: shardir-opt %s --unfold-stacks | filecheck %s
// RUN: shardir-opt %s --unfold-stacks=large_bytes=64 | filecheck %s --check-prefix=LARGE

// A reversed loop begins with the last repeat. Each takes the result of the one before.
// CHECK:      dist.state @l.2.w
// CHECK-NOT:  dist.stack
// CHECK:      %[[W2:.+]] = dist.load @l.2.w
// CHECK-NEXT: %[[Y2:.+]] = aten.mm(%first, %[[W2]])
// CHECK-NEXT: %[[W1:.+]] = dist.load @l.1.w
// CHECK-NEXT: %[[Y1:.+]] = aten.mm(%[[Y2]], %[[W1]])
// CHECK-NEXT: %[[W0:.+]] = dist.load @l.0.w
// CHECK-NEXT: %[[Y0:.+]] = aten.mm(%[[Y1]], %[[W0]])
// CHECK-NEXT: func.return %[[Y0]]

// LARGE: dist.loop_begin
dist.mesh @m = <dp = 2>
dist.state @l.0.w parameter : tensor<4x4xf32> {pinned = true}
dist.stack @s {repeats = [["l.0"], ["l.1"], ["l.2"]]}

func.func @step(%first: tensor<4x4xf32>) -> tensor<4x4xf32> {
  dist.loop_begin() {stack = @s, reversed = true}
  %x = dist.carry_in(%first) {stack = @s, slot = 0} : tensor<4x4xf32>
  %w = dist.load @l.0.w
  %y = aten.mm(%x, %w) : tensor<4x4xf32>
  dist.carry_out(%y) {stack = @s, slot = 0}
  dist.loop_end() {stack = @s}
  %last = dist.collect(%y) {stack = @s, repeats = [0]} : tensor<4x4xf32>
  func.return %last : tensor<4x4xf32>
}
