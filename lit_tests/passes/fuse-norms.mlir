// RUN: shardir-opt %s --fuse | shardir-opt | filecheck %s

!x = tensor<4x8xf32>
!half = tensor<4x8xbf16>
!row = tensor<4x1xf32>
builtin.module attributes {shardir.rank = 0} {
dist.mesh @m = <dp = 1>

// CHECK-LABEL: @a_bare_norm
// CHECK-NEXT:    aten._fused_rms_norm(%x) {normalized_shape = [8], weight = none, eps = 0.5}
// CHECK-NEXT:    func.return
func.func @a_bare_norm(%x: !x) -> !x {
  %squares = aten.pow(%x) {exponent = 2} : !x
  %total = aten.sum(%squares) {dim = [1], keepdim = true} : !row
  %mean = aten.div(%total) {other = 8} : !row
  %shifted = aten.add(%mean) {other = 0.5} : !row
  %scale = aten.rsqrt(%shifted) : !row
  %normed = aten.mul(%x, %scale) : !x
  func.return %normed : !x
}

// CHECK-LABEL: @the_norm_takes_in_its_weight_and_its_casts
// CHECK-NEXT:    aten._fused_rms_norm(%h, %w) {{.*}} : tensor<4x8xbf16>, tensor<4x1xf32>
// CHECK-NEXT:    func.return
func.func @the_norm_takes_in_its_weight_and_its_casts(%h: !half, %w: tensor<8xbf16>) -> !half {
  %x = aten.to(%h) : !x
  %squares = aten.pow(%x) {exponent = 2} : !x
  %total = aten.sum(%squares) {dim = [1], keepdim = true} : !row
  %mean = aten.div(%total) {other = 8} : !row
  %shifted = aten.add(%mean) {other = 0.5} : !row
  %scale = aten.rsqrt(%shifted) : !row
  %normed = aten.mul(%x, %scale) : !x
  %narrow = aten.to(%normed) : !half
  %y = aten.mul(%w, %narrow) : !half
  func.return %y : !half
}

// CHECK-LABEL: @the_weight_stays_out_if_the_bare_output_has_another_use
// CHECK-NEXT:    aten._fused_rms_norm(%x) {
// CHECK-NEXT:    aten.mul(%w,
func.func @the_weight_stays_out_if_the_bare_output_has_another_use(%x: !x, %w: tensor<8xf32>) -> (!x, !x) {
  %squares = aten.pow(%x) {exponent = 2} : !x
  %total = aten.sum(%squares) {dim = [1], keepdim = true} : !row
  %mean = aten.div(%total) {other = 8} : !row
  %shifted = aten.add(%mean) {other = 0.5} : !row
  %scale = aten.rsqrt(%shifted) : !row
  %normed = aten.mul(%x, %scale) : !x
  %y = aten.mul(%w, %normed) : !x
  func.return %y, %normed : !x, !x
}

// A shard of a split row divides by the length of the whole row.
// CHECK-LABEL: @another_divisor_is_no_norm
// CHECK-NOT:     _fused_rms_norm
// CHECK:         func.return
func.func @another_divisor_is_no_norm(%x: !x) -> !x {
  %squares = aten.pow(%x) {exponent = 2} : !x
  %total = aten.sum(%squares) {dim = [1], keepdim = true} : !row
  %mean = aten.div(%total) {other = 16} : !row
  %shifted = aten.add(%mean) {other = 0.5} : !row
  %scale = aten.rsqrt(%shifted) : !row
  %normed = aten.mul(%x, %scale) : !x
  func.return %normed : !x
}

// CHECK-LABEL: @the_scale_of_another_tensor_is_no_norm
// CHECK-NOT:     _fused_rms_norm
// CHECK:         func.return
func.func @the_scale_of_another_tensor_is_no_norm(%x: !x, %other: !x) -> !x {
  %squares = aten.pow(%x) {exponent = 2} : !x
  %total = aten.sum(%squares) {dim = [1], keepdim = true} : !row
  %mean = aten.div(%total) {other = 8} : !row
  %shifted = aten.add(%mean) {other = 0.5} : !row
  %scale = aten.rsqrt(%shifted) : !row
  %normed = aten.mul(%other, %scale) : !x
  func.return %normed : !x
}

// CHECK-LABEL: @a_bare_backward
// CHECK-NEXT:    %dx = aten._fused_rms_norm_backward(%grad, %x, %scale) {{.*}}output_mask = [true, false]
// CHECK-NEXT:    func.return %dx
func.func @a_bare_backward(%grad: !x, %x: !x, %scale: !row) -> !x {
  %terms = aten.mul(%grad, %x) : !x
  %direct = aten.mul(%grad, %scale) : !x
  %pull = aten.sum(%terms) {dim = [1], keepdim = true} : !row
  %cubed = aten.pow(%scale) {exponent = 3} : !row
  %halved = aten.mul(%pull) {other = -0.5} : !row
  %slope = aten.mul(%halved, %cubed) : !row
  %expanded = aten.expand(%slope) : !x
  %spread = aten.div(%expanded) {other = 8} : !x
  %same = aten.pow(%x) {exponent = 1} : !x
  %doubled = aten.mul(%same) {other = 2} : !x
  %correction = aten.mul(%spread, %doubled) : !x
  %dx = aten.add(%direct, %correction) : !x
  func.return %dx : !x
}

// CHECK-LABEL: @another_factor_is_no_backward
// CHECK-NOT:     _fused_rms_norm
// CHECK:         func.return
func.func @another_factor_is_no_backward(%grad: !x, %x: !x, %scale: !row) -> !x {
  %terms = aten.mul(%grad, %x) : !x
  %direct = aten.mul(%grad, %scale) : !x
  %pull = aten.sum(%terms) {dim = [1], keepdim = true} : !row
  %cubed = aten.pow(%scale) {exponent = 3} : !row
  %halved = aten.mul(%pull) {other = 0.5} : !row
  %slope = aten.mul(%halved, %cubed) : !row
  %expanded = aten.expand(%slope) : !x
  %spread = aten.div(%expanded) {other = 8} : !x
  %same = aten.pow(%x) {exponent = 1} : !x
  %doubled = aten.mul(%same) {other = 2} : !x
  %correction = aten.mul(%spread, %doubled) : !x
  %dx = aten.add(%direct, %correction) : !x
  func.return %dx : !x
}

// CHECK-LABEL: @a_whole_layer_is_two_kernels
// CHECK-NEXT:    aten._fused_rms_norm(%x, %w)
// CHECK-NEXT:    aten._fused_rms_norm_backward(%grad, %x, %{{.*}}, %w) {{.*}}output_mask = [true, true]
// CHECK-NEXT:    aten.view
// CHECK-NEXT:    func.return
func.func @a_whole_layer_is_two_kernels(%grad: !x, %x: !x, %w: tensor<8xf32>) -> (!x, !x, tensor<1x8xf32>) {
  %squares = aten.pow(%x) {exponent = 2} : !x
  %total = aten.sum(%squares) {dim = [1], keepdim = true} : !row
  %mean = aten.div(%total) {other = 8} : !row
  %shifted = aten.add(%mean) {other = 0.5} : !row
  %scale = aten.rsqrt(%shifted) : !row
  %normed = aten.mul(%x, %scale) : !x
  %y = aten.mul(%w, %normed) : !x
  %weighted = aten.mul(%grad, %w) : !x
  %products = aten.mul(%grad, %normed) : !x
  %dw = aten.sum(%products) {dim = [0], keepdim = true} : tensor<1x8xf32>
  %terms = aten.mul(%weighted, %x) : !x
  %direct = aten.mul(%weighted, %scale) : !x
  %pull = aten.sum(%terms) {dim = [1], keepdim = true} : !row
  %cubed = aten.pow(%scale) {exponent = 3} : !row
  %halved = aten.mul(%pull) {other = -0.5} : !row
  %slope = aten.mul(%halved, %cubed) : !row
  %expanded = aten.expand(%slope) : !x
  %spread = aten.div(%expanded) {other = 8} : !x
  %same = aten.pow(%x) {exponent = 1} : !x
  %doubled = aten.mul(%same) {other = 2} : !x
  %correction = aten.mul(%spread, %doubled) : !x
  %dx = aten.add(%direct, %correction) : !x
  func.return %y, %dx, %dw : !x, !x, tensor<1x8xf32>
}

// The output that the weight's gradient reads was dropped, and is made again from the saved scale.
// CHECK-LABEL: @a_recomputed_output
// CHECK-NEXT:  aten._fused_rms_norm_backward(%grad, %x, %scale, %w) {{.*}}output_mask = [true, true]
// CHECK-NOT:   aten.mul
func.func @a_recomputed_output(%grad: tensor<4x8xf32>, %x: tensor<4x8xf32>, %scale: tensor<4x1xf32>, %w: tensor<8xf32>)
    -> (tensor<4x8xf32>, tensor<8xf32>) {
  %weighted = aten.mul(%grad, %w) : tensor<4x8xf32>
  %normed = aten.mul(%x, %scale) : tensor<4x8xf32>
  %terms = aten.mul(%grad, %normed) : tensor<4x8xf32>
  %dw = aten.sum(%terms) {dim = [0], keepdim = false} : tensor<8xf32>
  %dx = aten._fused_rms_norm_backward(%weighted, %x, %scale) {normalized_shape = [8], weight = none, output_mask = [true, false]} : tensor<4x8xf32>
  func.return %dx, %dw : tensor<4x8xf32>, tensor<8xf32>
}
}
