// RUN: shardir-opt %s --auto-parallel --print-ir-before=lower-reshard --print-ir-after=plan,lower-reshard -o /dev/null 2>&1 | filecheck %s
// RUN: shardir-opt %s --auto-parallel --print-ir-after-change -o /dev/null 2>&1 | grep 'IR Dump' | filecheck %s --check-prefix=CHANGE
// RUN: shardir-opt %s --auto-parallel --print-ir-after-change --print-ir-after=plan,propagate -o /dev/null 2>&1 | grep 'IR Dump' | filecheck %s --check-prefix=ONE
// RUN: not shardir-opt %s --print-ir-after=propogate 2>&1 | filecheck %s --check-prefix=TYPO

// A value keeps its name when an op is put before it, and hands it to the value that replaces it.
// CHECK-LABEL: IR Dump After plan
// CHECK:         %1 = aten.relu(%0)
// CHECK-LABEL: IR Dump Before lower-reshard
// CHECK:         %3 = dist.reshard %0
// CHECK-NEXT:    %1 = aten.relu(%3)
// CHECK-NEXT:    %2 = aten.tanh(%1)
// CHECK-LABEL: IR Dump After lower-reshard
// CHECK:         %3 = dist.all_reduce %0
// CHECK-NEXT:    %1 = aten.relu(%3)
// CHECK-NEXT:    %2 = aten.tanh(%1)
// CHECK-NOT:   IR Dump

// CHANGE-NOT:  canonicalize
// CHANGE:      After propagate
// CHANGE-NEXT: After insert-reshards
// CHANGE-NOT:  overlap

// ONE-NOT: plan
// ONE:     After propagate
// ONE-NOT: After

// TYPO: error: cannot print the IR around 'propogate': no such pass; did you mean 'propagate'?
dist.mesh @m = <tp = 2>

func.func @main(%x: !dist.tensor<4x8xf32, @m, [_, tp]>, %w: tensor<8x4xf32>) -> tensor<4x4xf32> {
  %0 = aten.mm(%x, %w) : tensor<4x4xf32>
  %1 = aten.relu(%0) : tensor<4x4xf32>
  %2 = aten.tanh(%1) : tensor<4x4xf32>
  func.return %2 : tensor<4x4xf32>
}
