// RUN: afe-opt %s --target avx2 -p fit-integers --split-input-file | filecheck %s
// RUN: afe-opt %s --target avx2 -p 'fit-integers{optimize=size}' --split-input-file | filecheck %s --check-prefix SIZE

// Three signed bytes become a group of four unsigned ones, and 128 times the weights' sum is taken off again.
func.func @main(%x: tensor<8x3xi8>) -> tensor<8x1xi32> {
  %y = apu.stage 1 (%a = %x) -> tensor<8x1xi32> {
    %w = graph.constant [1, 2, 3] : tensor<3x1xi8>
    %sums = graph.matmul %a, %w : tensor<8x1xi32>
    graph.yield %sums
  }
  func.return %y : tensor<8x1xi32>
}

// CHECK:      graph.pad %a before [0, 0] after [0, 1]
// CHECK:      %[[W:\w+]] = graph.constant [1, 2, 3, 0] : tensor<4x1xi8>
// CHECK:      %[[UNSIGNED:\w+]] = graph.bitcast {{.*}} : tensor<8x4xui8>
// CHECK-NEXT: %[[SUMS:\w+]] = graph.matmul %[[UNSIGNED]], %[[W]]
// CHECK-NEXT: %[[EXCESS:\w+]] = graph.constant -768
// CHECK-NEXT: graph.add %[[SUMS]], %[[EXCESS]]

// -----

// Neighbours that could saturate become words.
func.func @main(%x: tensor<8x4xui8>) -> tensor<8x1xi32> {
  %y = apu.stage 1 (%a = %x) -> tensor<8x1xi32> {
    %loud = graph.constant [100, 29, 0, 0] : tensor<4x1xi8>
    %sums = graph.matmul %a, %loud : tensor<8x1xi32>
    graph.yield %sums
  }
  func.return %y : tensor<8x1xi32>
}

// CHECK:      %[[W:\w+]] = graph.constant [100, 29, 0, 0] : tensor<4x1xi16>
// CHECK-NEXT: %[[WORDS:\w+]] = graph.cast %a : tensor<8x4xi16>
// CHECK-NEXT: graph.matmul %[[WORDS]], %[[W]]

// SIZE: graph.matmul %a, %loud

// -----

// A depthwise layer sums in floats.
func.func @main(%x: tensor<1x9x8xui8>) -> tensor<1x7x8xi32> {
  %y = apu.stage 1 (%a = %x) -> tensor<1x7x8xi32> {
    %w = graph.constant 127 : tensor<3x1x8xi8>
    %sums = graph.conv %a, %w strides [1] dilations [1] before [0] after [0] groups 8 fill 0 : tensor<1x7x8xi32>
    graph.yield %sums
  }
  func.return %y : tensor<1x7x8xi32>
}

// CHECK:      %[[FLOATS:\w+]] = graph.cast %a : tensor<1x9x8xf32>
// CHECK:      %[[SUMS:\w+]] = graph.conv %[[FLOATS]], {{.*}} : tensor<1x7x8xf32>
// CHECK-NEXT: graph.cast %[[SUMS]] : tensor<1x7x8xi32>
