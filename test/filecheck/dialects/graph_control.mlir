// RUN: afe-opt %s --print-op-generic | afe-opt | filecheck %s

func.func @main(%x: tensor<4xf32>, %at: tensor<2xi64>, %go: tensor<i1>) -> tensor<?xf32> {
  %last, %all = graph.loop %i < 3 while %go (%h = %x) -> tensor<4xf32>, tensor<3x2xi64> {
    %next = graph.if %go -> tensor<4xf32> {
      %sums = graph.cumulate %h by add axis 0 : tensor<4xf32>
      graph.yield %sums
    } else {
      graph.yield %x
    }
    %top = graph.argsort %h first largest axis 0 : tensor<2xi64>
    graph.yield %go, %next, %top
  }
  %two = graph.constant 2.0 : tensor<2xf32>
  %set = graph.scatter %last, %at, %two by max axis 0 : tensor<4xf32>
  %y = graph.host "com.example.Trim"(%set, none, %all) with "{\"axis\": 0}" -> tensor<?xf32>
  func.return %y : tensor<?xf32>
}

// CHECK:      %last, %all = graph.loop %i < 3 while %go (%h = %x) -> tensor<4xf32>, tensor<3x2xi64> {
// CHECK-NEXT:   %next = graph.if %go -> tensor<4xf32> {
// CHECK-NEXT:     %sums = graph.cumulate %h by add axis 0 : tensor<4xf32>
// CHECK-NEXT:     graph.yield %sums
// CHECK-NEXT:   } else {
// CHECK-NEXT:     graph.yield %x
// CHECK-NEXT:   }
// CHECK-NEXT:   %top = graph.argsort %h first largest axis 0 : tensor<2xi64>
// CHECK-NEXT:   graph.yield %go, %next, %top
// CHECK-NEXT: }
// CHECK:      %set = graph.scatter %last, %at, %two by max axis 0 : tensor<4xf32>
// CHECK-NEXT: %y = graph.host "com.example.Trim"(%set, none, %all) with "{{.*}}axis{{.*}}: 0}" -> tensor<?xf32>
