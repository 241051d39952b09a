// RUN: shardir-opt %s --split-input-file --overlap="bucket_bytes=520" --overlap | filecheck %s

dist.mesh @m = <dp = 2>
!whole = !dist.tensor<8x8xf32, @m, [_, _]>
!pending = !dist.tensor<8x8xf32, @m, [_, _], partial<sum: dp>>
!columns = !dist.tensor<8x8xf32, @m, [_, dp]>
!rows = !dist.tensor<8x8xf32, @m, [dp, _]>

// CHECK-LABEL: @a_full_bucket_starts_while_the_next_fills
// CHECK-NEXT:  %a = aten.mm
// CHECK-NEXT:  %b = aten.mm
// CHECK-NEXT:  %ra, %rb = dist.all_reduce %a, %b over dp {async = true}
// CHECK-NEXT:  %c = aten.mm
// CHECK-NEXT:  %rc = dist.all_reduce %c over dp {async = true}
// CHECK-NEXT:  dist.wait %ra, %rb
// CHECK-NEXT:  dist.wait %rc
func.func @a_full_bucket_starts_while_the_next_fills(%x: !columns, %y: !rows) -> (!whole, !whole, !whole) {
  %a = aten.mm(%x, %y) : !pending
  %b = aten.mm(%x, %y) : !pending
  %c = aten.mm(%x, %y) : !pending
  %rc = dist.all_reduce %c : !whole
  %ra = dist.all_reduce %a : !whole
  %rb = dist.all_reduce %b : !whole
  func.return %ra, %rb, %rc : !whole, !whole, !whole
}

// CHECK-LABEL: @a_scalar_travels_with_a_later_tensor
// CHECK-NEXT:  %a = aten.mm
// CHECK-NEXT:  %total, %ra = dist.all_reduce %loss, %a over dp :
// CHECK-NEXT:  %mean = aten.div(%total)
func.func @a_scalar_travels_with_a_later_tensor(%loss: !dist.tensor<f32, @m, [], partial<sum: dp>>, %x: !columns, %y: !rows) {
  %total = dist.all_reduce %loss : !dist.tensor<f32, @m, []>
  %mean = aten.div(%total) {other = 8} : !dist.tensor<f32, @m, []>
  %a = aten.mm(%x, %y) : !pending
  %ra = dist.all_reduce %a : !whole
  func.return
}

// CHECK-LABEL: @what_is_needed_at_once_stays
// CHECK-NEXT:  %r = dist.all_reduce %x over dp :
// CHECK-NEXT:  aten.relu(%r)
func.func @what_is_needed_at_once_stays(%x: !pending) {
  %r = dist.all_reduce %x : !whole
  %y = aten.relu(%r) : !whole
  func.return
}

// CHECK-LABEL: @a_weight_gradient_covers_the_input_gradient
// CHECK-NEXT:  %dx = aten.mm
// CHECK-NEXT:  %r = dist.all_reduce %dx
// CHECK-NEXT:  %dw = aten.mm
// CHECK-NEXT:  dist.wait %r
func.func @a_weight_gradient_covers_the_input_gradient(%x: !whole, %g: !columns, %w: !rows) -> !columns {
  %dw = aten.mm(%x, %g) {origin = #dist.origin<backward>} : !columns
  %dx = aten.mm(%g, %w) {origin = #dist.origin<backward>} : !pending
  %r = dist.all_reduce %dx {origin = #dist.origin<backward>} : !whole
  %y = aten.relu(%r) {origin = #dist.origin<backward>} : !whole
  %z = aten.mm(%y, %g) {origin = #dist.origin<backward>} : !columns
  %unused = aten.relu(%z) {origin = #dist.origin<backward>} : !columns
  func.return %dw : !columns
}

// -----

// One bucket is gathered ahead of the one in use, and no more.
// CHECK-LABEL: @step
// CHECK:       %wa = dist.all_gather
// CHECK:       %wb = dist.all_gather
// CHECK-NEXT:  dist.wait %wa
// CHECK-NEXT:  %h1 = aten.mm
// CHECK:       %wc = dist.all_gather
// CHECK-NEXT:  dist.wait %wb
dist.mesh @m = <dp = 2>
!weight = !dist.tensor<11x11xf32, @m, [_, _]>
!rows = !dist.tensor<11x11xf32, @m, [dp, _]>
dist.state @a parameter : !rows
dist.state @b parameter : !rows
dist.state @c parameter : !rows
dist.state @d parameter : !rows
func.func @startup() {
  %zeros = aten.full() {fill_value = 0} : !rows
  dist.persist %zeros as @a
  dist.persist %zeros as @b
  dist.persist %zeros as @c
  dist.persist %zeros as @d
  func.return
}
func.func @step(%x: !rows) -> !rows {
  %a = dist.load @a
  %wa = dist.all_gather %a : !weight
  %h1 = aten.mm(%x, %wa) : !rows
  %b = dist.load @b
  %wb = dist.all_gather %b : !weight
  %h2 = aten.mm(%h1, %wb) : !rows
  %c = dist.load @c
  %wc = dist.all_gather %c : !weight
  %h3 = aten.mm(%h2, %wc) : !rows
  %d = dist.load @d
  %wd = dist.all_gather %d : !weight
  %h4 = aten.mm(%h3, %wd) : !rows
  func.return %h4 : !rows
}

// -----

dist.mesh @m = <ep = 2>
!ids = !dist.tensor<64xi64, @m, [ep]>
!rows = !dist.tensor<64x8xf32, @m, [ep, _]>

// CHECK-LABEL: @a_shared_expert_hides_the_dispatch
// CHECK-NEXT:  dist.route
// CHECK-NEXT:  %sent = dist.dispatch(%x, %route) {experts = 4, async = true}
// CHECK-NEXT:  %shared = aten.mm
// CHECK-NEXT:  dist.wait %sent
// CHECK-NEXT:  aten.expert_mm
// CHECK-NEXT:  dist.combine(%y, %route) {experts = 4} :
func.func @a_shared_expert_hides_the_dispatch(
    %x: !rows, %ids: !ids, %w: !dist.tensor<4x8x8xf32, @m, [ep, _, _]>, %v: !dist.tensor<8x8xf32, @m, [_, _]>) -> !rows {
  %route, %own = dist.route(%ids) {experts = 4} : !ids, !ids
  %sent = dist.dispatch(%x, %route) {experts = 4} : !rows
  %y = aten.expert_mm(%sent, %w, %own) {sorted = true, ragged = true} : !rows
  %back = dist.combine(%y, %route) {experts = 4} : !rows
  %shared = aten.mm(%x, %v) : !rows
  %sum = aten.add(%back, %shared) : !rows
  func.return %sum : !rows
}
