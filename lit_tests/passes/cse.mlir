// RUN: shardir-opt %s --cse | filecheck %s

dist.mesh @m = <dp = 2>

// CHECK-LABEL: @equal_ops_are_merged
// CHECK-NEXT:    %a = aten.exp(%x)
// CHECK-NEXT:    %c = aten.mul(%a) {other = 0.0}
// CHECK-NEXT:    %d = aten.mul(%a) {other = -0.0}
// CHECK-NEXT:    func.return %c, %d
func.func @equal_ops_are_merged(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %a = aten.exp(%x) : tensor<4xf32>
  %b = aten.exp(%x) : tensor<4xf32>
  %c = aten.mul(%a) {other = 0.0} : tensor<4xf32>
  %d = aten.mul(%b) {other = -0.0} : tensor<4xf32>
  func.return %c, %d : tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: @random_ops_stay_apart
// CHECK:         func.return %a, %b, %c, %d
func.func @random_ops_stay_apart() -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  %a = aten.randn() : tensor<4xf32>
  %b = aten.randn() : tensor<4xf32>
  %c = aten.call() {target = "mylib.noise.default", random = true} : tensor<4xf32>
  %d = aten.call() {target = "mylib.noise.default", random = true} : tensor<4xf32>
  func.return %a, %b, %c, %d : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: @a_recomputed_op_stays
// CHECK:         func.return %a, %b
func.func @a_recomputed_op_stays(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %a = aten.exp(%x) {origin = #dist.origin<forward>} : tensor<4xf32>
  %b = aten.exp(%x) {origin = #dist.origin<backward>} : tensor<4xf32>
  func.return %a, %b : tensor<4xf32>, tensor<4xf32>
}

!split = !dist.tensor<4xf32, @m, [dp]>
!whole = !dist.tensor<4xf32, @m, [_]>

// CHECK-LABEL: @equal_collectives_are_merged
// CHECK:         func.return %a, %a
func.func @equal_collectives_are_merged(%x: !split) -> (!whole, !whole) {
  %a = dist.all_gather %x over dp : !whole
  %b = dist.all_gather %x over dp : !whole
  func.return %a, %b : !whole, !whole
}
