// RUN: afe-opt %s -p read-in-place | filecheck %s
// RUN: afe-opt %s -p read-in-place,narrow-state | filecheck %s --check-prefix NARROW

// Two heads of keys serve three heads of queries each. The state holds them in float16.
!keys = tensor<2x1x?x8xf32, #graph.sizes<"n[1, 9]">>
!scores = tensor<6x1x?xf32, #graph.sizes<"n[1, 9]">>
builtin.module attributes {
  afe.dims = ["n[1, 9]"],
  afe.reads = ["k"],
  afe.state = ["{\"name\": \"k\", \"dtype\": \"float16\", \"axes\": [\"2\", \"1\", \"n[1, 9]\", \"8\"], \"room\": [2, 1, 9, 8], \"offset\": 0}"]
} {
  func.func @main(%q: tensor<6x1x8xf32>, %k: !keys) -> !scores {
    %half = graph.constant 0.5 : tensor<f32>
    %repeated = graph.broadcast %k : tensor<2x3x?x8xf32, #graph.sizes<"n[1, 9]">>
    %heads = graph.reshape %repeated : tensor<6x?x8xf32, #graph.sizes<"n[1, 9]">>
    %columns = graph.transpose %heads axes [0, 2, 1] : tensor<6x8x?xf32, #graph.sizes<"n[1, 9]">>
    %scaled = graph.mul %columns, %half : tensor<6x8x?xf32, #graph.sizes<"n[1, 9]">>
    %s = graph.matmul %q, %scaled : !scores
    %y = graph.softmax %s axis 2 : !scores
    func.return %y : !scores
  }
}

// CHECK:      graph.mul %q, %half
// CHECK-NEXT: graph.reshape {{.*}} : tensor<2x3x1x8xf32>
// CHECK-NEXT: graph.transpose %k axes [0, 1, 3, 2]
// CHECK-NEXT: graph.matmul {{.*}} : tensor<2x3x1x?xf32
// CHECK-NEXT: graph.softmax {{.*}} axis 3
// CHECK-NEXT: graph.reshape {{.*}} : tensor<6x1x?xf32
// CHECK-NEXT: func.return

// NARROW:      func.func @main({{.*}}, %k: tensor<2x1x?x8xf16
// NARROW-NEXT: graph.cast %k : tensor<2x1x?x8xf32
