// RUN: afe-opt %s --target avx2 -p regroup --split-input-file | filecheck %s
// RUN: afe-opt %s --target avx2 -p 'regroup{optimize=size}' --split-input-file | filecheck %s --check-prefix SIZE

// Two groups of four filters fill one vector.
func.func @main(%x: tensor<1x9x4xf32>) -> tensor<1x9x8xf32> {
  %y = apu.stage 1 (%a = %x) -> tensor<1x9x8xf32> {
    %w = graph.constant 2.0 : tensor<1x2x8xf32>
    %conv = graph.conv %a, %w strides [1] dilations [1] before [0] after [0] groups 2 fill 0.0 : tensor<1x9x8xf32>
    graph.yield %conv
  }
  func.return %y : tensor<1x9x8xf32>
}

// CHECK:      %[[W:\w+]] = graph.constant [2.0, 2.0, 2.0, 2.0, 0.0, 0.0, 0.0, 0.0, 2.0, {{.*}}, 2.0] : tensor<1x4x8xf32>
// CHECK-NEXT: graph.conv %a, %[[W]] {{.*}} groups 1

// SIZE: graph.conv %a, %w {{.*}} groups 2

// -----

// Two groups of eleven are computed apart, from one padded input.
func.func @main(%x: tensor<1x9x6xf32>) -> tensor<1x9x22xf32> {
  %y = apu.stage 1 (%a = %x) -> tensor<1x9x22xf32> {
    %w = graph.constant 2.0 : tensor<3x3x22xf32>
    %conv = graph.conv %a, %w strides [1] dilations [1] before [1] after [1] groups 2 fill 0.0 : tensor<1x9x22xf32>
    graph.yield %conv
  }
  func.return %y : tensor<1x9x22xf32>
}

// CHECK:      %[[PADDED:\w+]] = graph.pad %a before [0, 1, 0] after [0, 1, 0]
// CHECK-NEXT: %[[LOW:\w+]] = graph.slice %[[PADDED]] {{.*}} : tensor<1x11x3xf32>
// CHECK:      %[[FIRST:\w+]] = graph.conv %[[LOW]], {{.*}} before [0] after [0] groups 1
// CHECK-NEXT: %[[HIGH:\w+]] = graph.slice %[[PADDED]] {{.*}} : tensor<1x11x3xf32>
// CHECK:      %[[SECOND:\w+]] = graph.conv %[[HIGH]], {{.*}} before [0] after [0] groups 1
// CHECK-NEXT: graph.concat %[[FIRST]], %[[SECOND]]

// SIZE: graph.concat
