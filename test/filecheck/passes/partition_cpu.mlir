// RUN: afe-opt %s --target portable -p partition --no-locations | filecheck %s
// RUN: afe-opt %s --target portable -p 'partition{strict=true}' --verify-diagnostics | filecheck %s --check-prefix STRICT

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %before = graph.exp %x : tensor<4xf32>
  %odd = graph.host "com.example.Odd"(%before) with "{}" -> tensor<4xf32> loc("/odd")
  %beside = graph.neg %x : tensor<4xf32>
  %y = graph.add %odd, %beside : tensor<4xf32>
  func.return %y : tensor<4xf32>
}

// What does not depend on the fallback needs no stage of its own.
// CHECK:      apu.stage 1
// CHECK:        graph.exp
// CHECK:      graph.stage 2
// CHECK-NEXT:   graph.host
// CHECK-NEXT:   graph.yield
// CHECK:      apu.stage 3
// CHECK:        graph.add
// CHECK-NOT:  .stage

// STRICT: error:
// STRICT: /odd
