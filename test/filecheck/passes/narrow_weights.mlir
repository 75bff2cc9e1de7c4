// RUN: afe-opt %s --target avx2 -p narrow-weights | filecheck %s
// RUN: afe-opt %s --target avx2 -p narrow-weights | afe-opt -p round-activations | filecheck %s --check-prefix INT8
// RUN: afe-opt %s --target portable -p narrow-weights,round-activations | filecheck %s

func.func @main(%x: tensor<1x64xf32>) -> tensor<1x64xf32> {
  %y = apu.stage 1 (%a = %x) -> tensor<1x64xf32> {
    %codes = graph.constant 11 : tensor<2x32x64xui8>
    %scales = graph.constant 0.5 : tensor<2x1x64xf32>
    %zero = graph.constant 8 : tensor<ui8>
    %blocks = graph.dequantize %codes, %scales, %zero {int8_activations} : tensor<2x32x64xf32>
    %weights = graph.reshape %blocks : tensor<64x64xf32>
    %product = graph.matmul %a, %weights : tensor<1x64xf32> loc("/linear")
    graph.yield %product
  }
  func.return %y : tensor<1x64xf32>
}

// CHECK-NOT: graph.dequantize
// CHECK-DAG: %[[X:\w+]] = graph.reshape %a : tensor<1x2x1x32xf32>
// CHECK-DAG: %[[WORDS:\w+]] = graph.constant {{.*}} : tensor<64x2x1x4xi32>
// CHECK:     graph.blocked_matmul %[[X]], %[[WORDS]], {{.*}} bits 4 {int8_activations} : tensor<1x64xf32> loc("/linear")

// INT8:      graph.reduce {{.*}} axes [3] by max : tensor<1x2x1x1xi32>
// INT8:      graph.round
// INT8:      graph.blocked_dot {{.*}} codes unsigned bits 4 : tensor<1x64xf32> loc("/linear")
