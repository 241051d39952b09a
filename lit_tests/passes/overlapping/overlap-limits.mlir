// RUN: shardir-opt %s --split-input-file --overlap="bucket_bytes=256 in_flight_bytes=1024" | filecheck %s --check-prefixes=AHEAD,CHECK
// RUN: shardir-opt %s --split-input-file --overlap="bucket_bytes=256 in_flight_bytes=0" | filecheck %s --check-prefix=NONE
// RUN: not shardir-opt %s --split-input-file --overlap=bucket_bytes=-1 2>&1 | filecheck %s --check-prefix=NEGATIVE

// NEGATIVE: bucket_bytes and in_flight_bytes cannot be negative

// AHEAD-LABEL: @weights_in_flight
// AHEAD:       %wb = dist.all_gather
// AHEAD:       %h = aten.mm
// NONE-LABEL:  @weights_in_flight
// NONE:        %h = aten.mm
// NONE:        %wb = dist.all_gather
dist.mesh @m = <dp = 2>
!weight = !dist.tensor<8x8xf32, @m, [_, _]>
!rows = !dist.tensor<8x8xf32, @m, [dp, _]>
dist.state @a parameter : !rows
dist.state @b parameter : !rows
func.func @startup() {
  %zeros = aten.full() {fill_value = 0} : !rows
  dist.persist %zeros as @a
  dist.persist %zeros as @b
  func.return
}
func.func @weights_in_flight(%x: !rows) -> !rows {
  %a = dist.load @a
  %wa = dist.all_gather %a : !weight
  %h = aten.mm(%x, %wa) : !rows
  %b = dist.load @b
  %wb = dist.all_gather %b : !weight
  %y = aten.mm(%h, %wb) : !rows
  func.return %y : !rows
}

// -----

// The same with a memory limit that nothing meets.
// CHECK-LABEL: @no_room_to_prefetch
// CHECK:       %h = aten.mm
// CHECK:       %wb = dist.all_gather
builtin.module attributes {shardir.memory_limit = 1} {
  dist.mesh @m = <dp = 2>
  dist.state @b parameter : !dist.tensor<8x8xf32, @m, [dp, _]>
  dist.state @a parameter : !dist.tensor<8x8xf32, @m, [dp, _]>
  func.func @startup() {
    %zeros = aten.full() {fill_value = 0} : !dist.tensor<8x8xf32, @m, [dp, _]>
    dist.persist %zeros as @a
    dist.persist %zeros as @b
    func.return
  }
  func.func @no_room_to_prefetch(%x: !dist.tensor<8x8xf32, @m, [dp, _]>) {
    %a = dist.load @a
    %wa = dist.all_gather %a : !dist.tensor<8x8xf32, @m, [_, _]>
    %h = aten.mm(%x, %wa) : !dist.tensor<8x8xf32, @m, [dp, _]>
    %b = dist.load @b
    %wb = dist.all_gather %b : !dist.tensor<8x8xf32, @m, [_, _]>
    %y = aten.mm(%h, %wb) : !dist.tensor<8x8xf32, @m, [dp, _]>
    func.return
  }
}

// -----

// CHECK-LABEL: @an_order_written_by_hand_stays
// CHECK-NEXT:  %a = dist.all_reduce %x over dp {async = true}
// CHECK-NEXT:  %done = dist.wait %a
// CHECK-NEXT:  %b = dist.all_reduce %y over dp :
dist.mesh @m = <dp = 2>
!partial = !dist.tensor<4xf32, @m, [_], partial<sum: dp>>
!sum = !dist.tensor<4xf32, @m, [_]>
func.func @an_order_written_by_hand_stays(%x: !partial, %y: !partial) -> (!sum, !sum) {
  %a = dist.all_reduce %x {async = true} : !sum
  %done = dist.wait %a : !sum
  %b = dist.all_reduce %y : !sum
  func.return %done, %b : !sum, !sum
}
