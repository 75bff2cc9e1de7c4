// RUN: afe-opt %s --target avx2 -p bufferize,lower-to-loops --split-input-file --no-locations | filecheck %s

func.func @main(%x: tensor<19xf32>) -> tensor<19xf32> {
  %y = apu.stage 1 (%a = %x) -> tensor<19xf32> {
    %once = apu.kernel mapping [d0 vector] -> tensor<19xf32> {
      %first = graph.neg %a : tensor<19xf32> loc("first")
      graph.yield %first
    }
    %twice = apu.kernel mapping [d0 vector] -> tensor<19xf32> {
      %second = graph.neg %once : tensor<19xf32> loc("second")
      graph.yield %second
    }
    graph.yield %twice
  }
  func.return %y : tensor<19xf32>
}

// Equal kernels share a function. A vector loop is cut to the target's lanes, and ends in a short vector.
// CHECK:      apu.parallel {{.*}} kernel [[NEG:neg_\w+]] blocks 1
// CHECK-NEXT: apu.parallel {{.*}} kernel [[NEG]] blocks 1
// CHECK:      func.func @[[NEG]]
// CHECK-NEXT:   loop.for count 2 (%d0) {
// CHECK-NEXT:     loop.load %in0 [%d0 * 8] : vector<8xf32>
// CHECK:        loop.load %in0 first 3 [16] : vector<8xf32>
// CHECK:        loop.store %out, {{.*}} first 3 [16]

// -----

func.func @main(%x: tensor<8x5xf32>, %w: tensor<5x8xf32>) -> tensor<8x8xf32> {
  %y = apu.stage 1 (%a = %x, %b = %w) -> tensor<8x8xf32> {
    %result = apu.kernel mapping [m by 4 threaded, c, m unrolled, k vector] -> tensor<8x8xf32> {
      %product = graph.matmul %a, %b : tensor<8x8xf32>
      %root = graph.sqrt %product : tensor<8x8xf32>
      graph.yield %root
    }
    graph.yield %result
  }
  func.return %y : tensor<8x8xf32>
}

// A threaded loop becomes blocks, the sums are a register tile, and the epilogue follows the reduction.
// CHECK:      apu.parallel {{.*}} kernel matmul_sqrt_{{\w+}} blocks 2
// CHECK:        %sums = loop.local : memref<4x8xf32>
// CHECK:        loop.for count 5 (%c) {
// CHECK-NEXT:     loop.for count 4 unroll 4
// CHECK:            function fma : vector<8xf32>
// CHECK-NEXT:       loop.store %sums
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK:        function sqrt : vector<8xf32>
// CHECK-NEXT:   loop.store %out
