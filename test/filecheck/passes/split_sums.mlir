// RUN: afe-opt %s -p split-sums | filecheck %s

func.func @main(%x: tensor<300x300xf32>) -> (tensor<1x1xf32>, tensor<1x1xf32>, tensor<300x1xf32>) {
  %all, %top, %rows = apu.stage 1 (%a = %x) -> tensor<1x1xf32>, tensor<1x1xf32>, tensor<300x1xf32> {
    %long = graph.reduce %a axes [0, 1] by add : tensor<1x1xf32>
    %extreme = graph.reduce %a axes [0, 1] by max : tensor<1x1xf32>
    %short = graph.reduce %a axes [1] by add : tensor<300x1xf32>
    graph.yield %long, %extreme, %short
  }
  func.return %all, %top, %rows : tensor<1x1xf32>, tensor<1x1xf32>, tensor<300x1xf32>
}

// CHECK:      %[[PARTS:\w+]] = graph.reduce %a axes [0] by add
// CHECK-NEXT: graph.reduce %[[PARTS]] axes [1] by add
// CHECK-NEXT: %[[COLUMNS:\w+]] = graph.reduce %a axes [0] by max
// CHECK-NEXT: graph.reduce %[[COLUMNS]] axes [1] by max
// CHECK-NEXT: %short = graph.reduce %a axes [1] by add
