// RUN: shardir-opt %s --context-parallel | filecheck %s --check-prefix=CHOSEN
// RUN: shardir-opt %s --context-parallel=method=ring --verify-diagnostics | filecheck %s --check-prefix=RING
// RUN: shardir-opt %s --context-parallel=method=gather | filecheck %s --check-prefix=GATHER
// RUN: sed 's/cp/dp/g' %s | not shardir-opt --context-parallel=method=ring 2>&1 | filecheck %s --check-prefix=NO-AXIS

// GATHER-NOT: {{[{ ]}}context_parallel =
// NO-AXIS: context_parallel needs a 'cp' axis

dist.mesh @m = <cp = 4>

// CHOSEN-LABEL: @heads_that_divide
// CHOSEN-NEXT:  context_parallel = "ulysses"
// RING-LABEL:   @heads_that_divide(%x: !dist.tensor<1x8x65536x64xf32, @m, [_, _, (16384, 4:cp), _]>)
// RING-NEXT:    context_parallel = "ring"
func.func @heads_that_divide(%x: !dist.tensor<1x8x65536x64xf32, @m, [_, _, cp, _]>) {
  %out, %lse = aten.attention(%x, %x, %x) {is_causal = true} : tensor<1x8x65536x64xf32>, tensor<1x8x65536xf32>
  func.return
}

// CHOSEN-LABEL: @one_head
// CHOSEN-NEXT:  context_parallel = "ring"
func.func @one_head(%x: !dist.tensor<1x1x65536x64xf32, @m, [_, _, cp, _]>) {
  %out, %lse = aten.attention(%x, %x, %x) {is_causal = true} : tensor<1x1x65536x64xf32>, tensor<1x1x65536xf32>
  func.return
}

// Latency rules here, and a gather has the fewest messages. A window is balanced without stripes.
// CHOSEN-LABEL: @a_short_window
// CHOSEN-NEXT:  {is_causal = true, triu = -3}
// RING-LABEL:   @a_short_window(%x: !dist.tensor<1x8x32x4xf32, @m, [_, _, cp, _]>)
// RING-NEXT:    context_parallel = "ring"
func.func @a_short_window(%x: !dist.tensor<1x8x32x4xf32, @m, [_, _, cp, _]>) {
  %out, %lse = aten.attention(%x, %x, %x) {is_causal = true, triu = -3} : tensor<1x8x32x4xf32>, tensor<1x8x32xf32>
  func.return
}

// RING-LABEL: @other_keys
// RING-NEXT:  aten.attention(%x, %keys, %keys) :
func.func @other_keys(%x: !dist.tensor<1x1x8x4xf32, @m, [_, _, cp, _]>, %keys: tensor<1x1x5x4xf32>) {
  // expected-remark @+1 {{cannot use context_parallel='ring', since its keys are another sequence than its queries}}
  %out, %lse = aten.attention(%x, %keys, %keys) : tensor<1x1x8x4xf32>, tensor<1x1x8xf32>
  func.return
}

// expected-remark @+1 {{context_parallel='ring' has no effect: nothing calls scaled_dot_product_attention}}
func.func @no_attention(%x: tensor<8xf32>) {
  func.return
}

// Each rank needs all of a padding mask, so it is given it whole.
// RING-LABEL: @the_input_of_a_mask_stays_whole(
// RING-SAME:  %x: !dist.tensor<1x8x32x4xf32, @m, [_, _, cp, _]>, %present: !dist.tensor<1x32xi1, @m, [_, _]>)
func.func @the_input_of_a_mask_stays_whole(
    %x: !dist.tensor<1x8x32x4xf32, @m, [_, _, cp, _]>, %present: !dist.tensor<1x32xi1, @m, [_, cp]>) {
  %mask = aten.view(%present) : tensor<1x1x1x32xi1>
  %out, %lse = aten.attention(%x, %x, %x, %mask) {is_causal = false} : tensor<1x8x32x4xf32>, tensor<1x8x32xf32>
  func.return
}
