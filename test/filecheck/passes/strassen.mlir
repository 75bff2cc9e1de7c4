// RUN: afe-opt %s --target avx2 -p strassen | filecheck %s
// RUN: afe-opt %s --target avx2 -p 'strassen{optimize=size}' | filecheck %s --check-prefix SIZE

func.func @main(%x: tensor<1x128x384xf32>, %b: tensor<512xf32>) -> tensor<1x128x512xf32> {
  %y = apu.stage 1 (%a = %x, %bias = %b) -> tensor<1x128x512xf32> {
    %w = graph.constant 0.5 : tensor<384x512xf32>
    %product = graph.matmul %a, %w : tensor<1x128x512xf32>
    %biased = graph.add %product, %bias : tensor<1x128x512xf32>
    graph.yield %biased
  }
  func.return %y : tensor<1x128x512xf32>
}

// The bias is added in halves, before the result gets its shape back.
// CHECK:      %[[LEFT:\w+]] = graph.strassen_input {{.*}} : tensor<7x64x192xf32>
// CHECK:      %[[PRODUCTS:\w+]] = graph.matmul %[[LEFT]], {{.*}} : tensor<7x64x256xf32>
// CHECK-NEXT: %[[HALVES:\w+]] = graph.strassen_output %[[PRODUCTS]] : tensor<128x2x256xf32>
// CHECK-NEXT: %[[BIAS:\w+]] = graph.reshape %bias : tensor<2x256xf32>
// CHECK-NEXT: %[[SUM:\w+]] = graph.add %[[HALVES]], %[[BIAS]]
// CHECK-NEXT: graph.reshape %[[SUM]] : tensor<1x128x512xf32>

// SIZE: graph.matmul %a, %w
