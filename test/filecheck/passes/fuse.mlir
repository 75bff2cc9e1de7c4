// RUN: afe-opt %s -p fuse --split-input-file | filecheck %s

// A bias, a residual and an activation follow a product in its kernel. The next product starts another.
func.func @main(%x: tensor<8x8xf32>, %row: tensor<8xf32>) -> tensor<8x8xf32> {
  %y = apu.stage 1 (%a = %x, %bias = %row) -> tensor<8x8xf32> {
    %product = graph.matmul %a, %a : tensor<8x8xf32> loc("dense")
    %biased = graph.add %product, %bias : tensor<8x8xf32> loc("dense")
    %residual = graph.add %biased, %a : tensor<8x8xf32> loc("skip")
    %active = graph.tanh %residual : tensor<8x8xf32> loc("tanh")
    %next = graph.matmul %active, %a : tensor<8x8xf32>
    graph.yield %next
  }
  func.return %y : tensor<8x8xf32>
}

// CHECK:      %[[FIRST:\w+]] = apu.kernel
// CHECK-NEXT:   graph.matmul %a, %a
// CHECK-NEXT:   graph.add {{.*}}, %bias
// CHECK-NEXT:   graph.add {{.*}}, %a
// CHECK-NEXT:   graph.tanh
// CHECK-NEXT:   graph.yield
// CHECK-NEXT: } loc(fused["dense", "skip", "tanh"])
// CHECK-NEXT: apu.kernel
// CHECK-NEXT:   graph.matmul %[[FIRST]], %a

// -----

// What a product would compute again at every read stays out of it, and so does a concatenation.
func.func @main(%x: tensor<8x8xf32>) -> tensor<16x8xf32> {
  %y = apu.stage 1 (%b = %x) -> tensor<16x8xf32> {
    %power = graph.exp %b : tensor<8x8xf32>
    %product = graph.matmul %power, %b : tensor<8x8xf32>
    %both = graph.concat %product, %b axis 0 : tensor<16x8xf32>
    graph.yield %both
  }
  func.return %y : tensor<16x8xf32>
}

// CHECK:      graph.exp %b
// CHECK-NEXT:   graph.yield
// CHECK-NEXT: }
// CHECK-NEXT: %[[PRODUCT:\w+]] = apu.kernel
// CHECK-NEXT:   graph.matmul
// CHECK-NEXT:   graph.yield
// CHECK-NEXT: }
// CHECK-NEXT: graph.concat %[[PRODUCT]], %b
