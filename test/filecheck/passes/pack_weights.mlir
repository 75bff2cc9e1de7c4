// RUN: afe-opt %s --target avx2 -p pack-weights | filecheck %s

func.func @main(%x: tensor<6x64xf32>) {
  %y, %z = apu.stage 1 (%a = %x) -> tensor<6x30xf32>, tensor<6x30xf32> {
    %w = graph.constant "0123456789abcdef0123456789abcdef" : tensor<64x30xf32>
    %narrow = apu.kernel mapping [k by 8, c, m unrolled, k vector] -> tensor<6x30xf32> {
      %first = graph.matmul %a, %w : tensor<6x30xf32>
      graph.yield %first
    }
    %wide = apu.kernel mapping [k by 16, c, m unrolled, k by 8 unrolled, k vector] -> tensor<6x30xf32> {
      %second = graph.matmul %a, %w : tensor<6x30xf32>
      graph.yield %second
    }
    graph.yield %narrow, %wide
  }
  func.return
}

// Each reader gets panels as wide as its register tile, and the last panel is padded.
// CHECK-DAG: %[[EIGHT:\w+]] = graph.constant {{.*}} tensor<64x30xf32, #loop.layout<[64:8], [4:512, 8:1]>>
// CHECK-DAG: %[[SIXTEEN:\w+]] = graph.constant {{.*}} tensor<64x30xf32, #loop.layout<[64:16], [2:1024, 16:1]>>
// CHECK:     %first = graph.matmul %a, %[[EIGHT]]
// CHECK:     %second = graph.matmul %a, %[[SIXTEEN]]
