// RUN: shardir-opt %s --split-input-file -p capture-experts | filecheck %s

// Each of 4 tokens goes to 2 of 3 experts. The sort goes, and the transpose and the bias join the product.
dist.mesh @m = <ep = 2>
func.func @main(%x: tensor<4x8xf32>, %ids: tensor<8xi64>, %w: tensor<3x6x8xf32>, %b: tensor<3x6xf32>) -> tensor<8x6xf32> {
  %sorted, %order = aten.sort(%ids) {dim = 0} : tensor<8xi64>, tensor<8xi64>
  %tokens = aten.floor_divide(%order) {other = 2} : tensor<8xi64>
  %rows = aten.index(%x, %tokens) {indices = [true]} : tensor<8x8xf32>
  %floats = aten.to(%sorted) : tensor<8xf32>
  %counts = aten.histc(%floats) {bins = 3, min = 0, max = 2} : tensor<3xf32>
  %ends = aten.cumsum(%counts) {dim = 0} : tensor<3xi32>
  %wt = aten.permute(%w) {dims = [0, 2, 1]} : tensor<3x8x6xf32>
  %product = aten.call(%rows, %wt, %ends) {target = "aten._grouped_mm.default"} : tensor<8x6xf32>
  %bias = aten.index(%b, %sorted) {indices = [true]} : tensor<8x6xf32>
  %sum = aten.add(%product, %bias) : tensor<8x6xf32>
  %y = aten.silu(%sum) : tensor<8x6xf32>
  %empty = aten.full() {fill_value = 0} : tensor<8x6xf32>
  %out = aten.index_copy(%empty, %order, %y) {dim = 0} : tensor<8x6xf32>
  func.return %out : tensor<8x6xf32>
}
// CHECK:      func.func @main
// CHECK-NEXT:   aten.view(%x) : tensor<4x1x8xf32>
// CHECK-NEXT:   aten.expand({{.*}}) : tensor<4x2x8xf32>
// CHECK-NEXT:   %[[ROWS:.*]] = aten.view({{.*}}) : tensor<8x8xf32>
// CHECK-NEXT:   %[[SUM:.*]] = aten.expert_mm(%[[ROWS]], %w, %ids, %b) {transposed = true} : tensor<8x6xf32>
// CHECK-NEXT:   %y = aten.silu(%[[SUM]])
// CHECK-NEXT:   func.return %y

// -----

// A weight's gradient comes out transposed by swapping its operands. The order may be undone by its inverse.
dist.mesh @m = <ep = 2>
func.func @main(%x: tensor<8x4xf32>, %dy: tensor<8x6xf32>, %ids: tensor<8xi64>) -> (tensor<3x6x4xf32>, tensor<8x4xf32>) {
  %sorted, %order = aten.sort(%ids) {dim = 0} : tensor<8xi64>, tensor<8xi64>
  %rows = aten.index_select(%x, %order) {dim = 0} : tensor<8x4xf32>
  %grads = aten.index_select(%dy, %order) {dim = 0} : tensor<8x6xf32>
  %zeros = aten.full() {fill_value = 0} : tensor<3xi64>
  %ones = aten.full() {fill_value = 1} : tensor<8xi64>
  %counts = aten.scatter_add(%zeros, %ids, %ones) {dim = 0} : tensor<3xi64>
  %ends = aten.cumsum(%counts) {dim = 0} : tensor<3xi32>
  %columns = aten.permute(%rows) {dims = [1, 0]} : tensor<4x8xf32>
  %dwt = aten.call(%columns, %grads, %ends) {target = "aten._grouped_mm.default"} : tensor<3x4x6xf32>
  %dw = aten.permute(%dwt) {dims = [0, 2, 1]} : tensor<3x6x4xf32>
  %unused, %inverse = aten.sort(%order) {dim = 0} : tensor<8xi64>, tensor<8xi64>
  %back = aten.index(%rows, %inverse) {indices = [true]} : tensor<8x4xf32>
  func.return %dw, %back : tensor<3x6x4xf32>, tensor<8x4xf32>
}
// CHECK:      func.func @main
// CHECK-NEXT:   %[[DW:.*]] = aten.expert_outer(%dy, %x, %ids) : tensor<3x6x4xf32>
// CHECK-NEXT:   func.return %[[DW]], %x

// -----

// A running sum over the sorted rows depends on their order, so everything stays.
dist.mesh @m = <ep = 2>
func.func @main(%x: tensor<8x4xf32>, %ids: tensor<8xi64>, %w: tensor<3x4x4xf32>) -> tensor<8x4xf32> {
  %sorted, %order = aten.sort(%ids) {dim = 0} : tensor<8xi64>, tensor<8xi64>
  %rows = aten.index(%x, %order) {indices = [true]} : tensor<8x4xf32>
  %floats = aten.to(%ids) : tensor<8xf32>
  %counts = aten.histc(%floats) {bins = 3, min = 0, max = 2} : tensor<3xf32>
  %ends = aten.cumsum(%counts) {dim = 0} : tensor<3xi32>
  %product = aten.call(%rows, %w, %ends) {target = "aten._grouped_mm.default"} : tensor<8x4xf32>
  %running = aten.cumsum(%product) {dim = 0} : tensor<8x4xf32>
  %out = aten.index_copy(%x, %order, %running) {dim = 0} : tensor<8x4xf32>
  func.return %out : tensor<8x4xf32>
}
// CHECK:      func.func @main
// CHECK-NEXT:   aten.sort
// CHECK:        aten._grouped_mm

// -----

// So it does if the groups are not those of the ids that were sorted.
dist.mesh @m = <ep = 2>
func.func @main(%x: tensor<8x4xf32>, %ids: tensor<8xi64>, %other: tensor<8xf32>, %w: tensor<3x4x4xf32>) -> tensor<8x4xf32> {
  %sorted, %order = aten.sort(%ids) {dim = 0} : tensor<8xi64>, tensor<8xi64>
  %rows = aten.index(%x, %order) {indices = [true]} : tensor<8x4xf32>
  %counts = aten.histc(%other) {bins = 3, min = 0, max = 2} : tensor<3xf32>
  %ends = aten.cumsum(%counts) {dim = 0} : tensor<3xi32>
  %product = aten.call(%rows, %w, %ends) {target = "aten._grouped_mm.default"} : tensor<8x4xf32>
  %out = aten.index_copy(%x, %order, %product) {dim = 0} : tensor<8x4xf32>
  func.return %out : tensor<8x4xf32>
}
// CHECK:      func.func @main
// CHECK-NEXT:   aten.sort
// CHECK:        aten._grouped_mm

// -----

// Each row's matrix, picked by index. The ids still go through an index, which wraps or refuses those out of range.
dist.mesh @m = <ep = 2>
func.func @main(%x: tensor<8x4xf32>, %ids: tensor<8xi64>, %w: tensor<3x6x4xf32>) -> tensor<8x6xf32> {
  %picked = aten.index(%w, %ids) {indices = [true]} : tensor<8x6x4xf32>
  %columns = aten.view(%x) : tensor<8x4x1xf32>
  %product = aten.bmm(%picked, %columns) : tensor<8x6x1xf32>
  %y = aten.view(%product) : tensor<8x6xf32>
  func.return %y : tensor<8x6xf32>
}
// CHECK:      func.func @main
// CHECK-NEXT:   %[[ALL:.*]] = aten.arange()
// CHECK-NEXT:   %[[IDS:.*]] = aten.index(%[[ALL]], %ids)
// CHECK-NEXT:   %[[Y:.*]] = aten.expert_mm(%x, %w, %[[IDS]]) {transposed = true} : tensor<8x6xf32>
// CHECK-NEXT:   func.return %[[Y]]
