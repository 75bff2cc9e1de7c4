// RUN: afe-opt %s --target avx2 -p winograd | filecheck %s
// RUN: afe-opt %s --target avx2 -p 'winograd{optimize=size}' | filecheck %s --check-prefix SIZE

// Many pixels and channels: any estimate favours the transform.
func.func @main(%x: tensor<1x56x56x128xf32>) -> tensor<1x56x56x128xf32> {
  %y = apu.stage 1 (%a = %x) -> tensor<1x56x56x128xf32> {
    %w = graph.constant 0.5 : tensor<3x3x128x128xf32>
    %conv = graph.conv %a, %w strides [1, 1] dilations [1, 1] before [1, 1] after [1, 1] groups 1 fill 0.0
      : tensor<1x56x56x128xf32> loc("/conv")
    graph.yield %conv
  }
  func.return %y : tensor<1x56x56x128xf32>
}

// CHECK:      %[[PADDED:\w+]] = graph.pad %a before [0, 1, 1, 0]
// CHECK:      %[[PLANES:\w+]] = graph.winograd_input %[[PADDED]] tile [[TILE:.\d, \d.]] window [3, 3] strides [1, 1]
// CHECK:      %[[PRODUCTS:\w+]] = graph.matmul %[[PLANES]], {{.*}} loc("/conv")
// CHECK-NEXT: graph.winograd_output %[[PRODUCTS]] tile [[TILE]] window [3, 3] strides [1, 1] : tensor<1x56x56x128xf32>

// SIZE: graph.conv
