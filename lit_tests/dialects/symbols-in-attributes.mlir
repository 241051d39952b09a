// RUN: shardir-opt %s | shardir-opt | filecheck %s

// A number in the batch that has become a symbol is named before it is declared.

// CHECK: value = #dist.expr<count>
// CHECK: dist.symbol count {example = 4, min = 0}
builtin.module attributes {shardir.inputs = {kind = "dict", keys = ["x", "count"], items = [{kind = "tensor"}, {kind = "value", value = #dist.expr<count>}]}} {
  dist.symbol count {example = 4, min = 0}
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = aten.div(%x) {other = #dist.expr<count>} : tensor<4xf32>
    func.return %y : tensor<4xf32>
  }
}
