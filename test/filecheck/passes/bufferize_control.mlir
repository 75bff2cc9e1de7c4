// RUN: afe-opt %s --target portable --through bufferize --no-locations | filecheck %s

func.func @main(%x: tensor<4xf32>, %go: tensor<i1>) -> (tensor<4xf32>, tensor<3x4xf32>) {
  %last, %all = graph.loop %i < 3 while %go (%h = %x) -> tensor<4xf32>, tensor<3x4xf32> {
    %next = graph.if %go -> tensor<4xf32> {
      %root = graph.sqrt %h : tensor<4xf32>
      graph.yield %root
    } else {
      graph.yield %x
    }
    graph.yield %go, %next, %h
  }
  func.return %last, %all : tensor<4xf32>, tensor<3x4xf32>
}

// The whole loop is in the entry function. A row is stacked before the carried value moves on.
// CHECK:      func.func @entry1({{.*}}, %[[LAST:\w+]]: memref<4xf32>, %[[ALL:\w+]]: memref<3x4xf32>)
// CHECK:        loop.for count 3 (%trip) {
// CHECK:            loop.break
// CHECK:          loop.if
// CHECK:              graph.sqrt
// CHECK:            loop.write %[[NEXT:\w+]],
// CHECK-NEXT:     } else {
// CHECK:            loop.write %[[NEXT]],
// CHECK:          %[[ROW:\w+]] = loop.load %[[LAST]] [0] : vector<4xf32>
// CHECK-NEXT:     loop.store %[[ALL]], %[[ROW]] [%trip * 4]
// CHECK-NEXT:     %[[NEW:\w+]] = loop.load %[[NEXT]] [0] : vector<4xf32>
// CHECK-NEXT:     loop.store %[[LAST]], %[[NEW]] [0]
