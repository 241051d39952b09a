// RUN: shardir-opt %s --auto-parallel | filecheck %s

// An assertion stays although nothing uses it, and all ranks get its condition.
dist.mesh @m = <dp = 2>
func.func @step(%x: !dist.tensor<8xi1, @m, [dp]>) -> tensor<i1> {
  %holds = aten.all(%x) : tensor<i1>
  %ok = aten.assert(%holds) {error = "ValueError", message = "a row is false"} : tensor<i1>
  func.return %holds : tensor<i1>
}
// CHECK:      dist.all_reduce
// CHECK-NEXT: aten.assert({{.*}}) {error = "ValueError", message = "a row is false"} : !dist.tensor<i1, @m, []>
