// RUN: afe-opt %s --target avx2 -p pair-channels --split-input-file | filecheck %s
// RUN: afe-opt %s --target cortex-a65 -p pair-channels --split-input-file | filecheck %s --check-prefix ARM

// 255 * (100 + 90) leaves 16 bits. Each large weight gets a small neighbour, and the layer before follows suit.
func.func @main(%x: tensor<8x1xui8>) -> tensor<8x1xi32> {
  %y = apu.stage 1 (%a = %x) -> tensor<8x1xi32> {
    %expand = graph.constant [1, 2, 3, 4] : tensor<1x4xi8>
    %sums = graph.matmul %a, %expand : tensor<8x4xi32>
    %bytes = graph.cast %sums : tensor<8x4xui8>
    %project = graph.constant [100, 90, 10, 20] : tensor<4x1xi8>
    %result = graph.matmul %bytes, %project : tensor<8x1xi32>
    graph.yield %result
  }
  func.return %y : tensor<8x1xi32>
}

// CHECK: graph.constant [1, 3, 2, 4] : tensor<1x4xi8>
// CHECK: graph.constant [100, 10, 90, 20] : tensor<4x1xi8>

// ARM: graph.constant [1, 2, 3, 4]
// ARM: graph.constant [100, 90, 10, 20]

// -----

// Channels that something else reads keep their order.
func.func @main(%x: tensor<8x1xui8>) -> (tensor<8x1xi32>, tensor<8x4xi32>) {
  %y, %z = apu.stage 1 (%a = %x) -> tensor<8x1xi32>, tensor<8x4xi32> {
    %expand = graph.constant [1, 2, 3, 4] : tensor<1x4xi8>
    %sums = graph.matmul %a, %expand : tensor<8x4xi32>
    %bytes = graph.cast %sums : tensor<8x4xui8>
    %project = graph.constant [100, 90, 10, 20] : tensor<4x1xi8>
    %result = graph.matmul %bytes, %project : tensor<8x1xi32>
    graph.yield %result, %sums
  }
  func.return %y, %z : tensor<8x1xi32>, tensor<8x4xi32>
}

// CHECK: graph.constant [1, 2, 3, 4]
// CHECK: graph.constant [100, 90, 10, 20]
