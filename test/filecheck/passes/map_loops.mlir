// RUN: afe-opt %s --target avx2 -p map-loops | filecheck %s

func.func @main(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %y = apu.stage 1 (%a = %x) -> tensor<512x512xf32> {
    %chosen = apu.kernel -> tensor<512x512xf32> {
      %product = graph.matmul %a, %a : tensor<512x512xf32>
      graph.yield %product
    }
    %given = apu.kernel mapping [d1, d0] -> tensor<512x512xf32> { graph.yield %chosen }
    %tiled = apu.kernel -> tensor<512x512xf32> {
      %producer = apu.kernel -> tensor<512x512xf32> { graph.yield %given }
      %power = graph.exp %producer : tensor<512x512xf32>
      graph.yield %power
    }
    graph.yield %tiled
  }
  func.return %y : tensor<512x512xf32>
}

// CHECK:      %chosen = apu.kernel mapping [{{.*}}threaded{{.*}}, m unrolled{{.*}}, k vector{{.*}}]
// CHECK:      %given = apu.kernel mapping [d1, d0]
// CHECK:      %tiled = apu.kernel mapping [{{.*}}threaded computes(0){{.*}} vector]
// CHECK-NEXT:   %producer = apu.kernel mapping [{{.*}} vector]
