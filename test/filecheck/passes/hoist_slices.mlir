// RUN: afe-opt %s -p hoist-slices | filecheck %s

// The last row of a normalised product needs only the last row of the input, which two ops read.
builtin.module attributes {afe.dims = ["n[1, 9]"]} {
  func.func @main(%x: tensor<?x4xf32, #graph.sizes<"n[1, 9]">>, %w: tensor<4x8xf32>) -> tensor<1x8xf32> {
    %top = graph.reduce %x axes [1] by max : tensor<?x1xf32, #graph.sizes<"n[1, 9]">>
    %low = graph.sub %x, %top : tensor<?x4xf32, #graph.sizes<"n[1, 9]">>
    %p = graph.matmul %low, %w : tensor<?x8xf32, #graph.sizes<"n[1, 9]">>
    %y = graph.slice %p starts [0, 0] steps [1, 1] shifts ["n[1, 9] - 1", 0] : tensor<1x8xf32>
    func.return %y : tensor<1x8xf32>
  }
}

// CHECK:      graph.slice %x {{.*}} : tensor<1x4xf32>
// CHECK-NEXT: graph.reduce {{.*}} : tensor<1x1xf32>
// CHECK-NEXT: graph.slice %x {{.*}} : tensor<1x4xf32>
// CHECK-NEXT: graph.sub {{.*}} : tensor<1x4xf32>
// CHECK-NEXT: graph.matmul {{.*}}, %w : tensor<1x8xf32>
// CHECK-NEXT: func.return
