// RUN: afe-opt %s --target mlsoc -p 'insert-preprocessing{frame="x=6x8" bgr=true}' | filecheck %s

func.func @main(%x: tensor<1x3x4x4xf32>) -> tensor<1x3x4x4xf32> attributes {inputs = ["x"], outputs = ["y"]} {
  %y = graph.exp %x : tensor<1x3x4x4xf32>
  func.return %y : tensor<1x3x4x4xf32>
}

// CHECK:      func.func @main(%[[FRAME:.*]]: tensor<1x6x8x3xui8>)
// CHECK:        ev.preprocess %[[FRAME]], {{.*}} order [2, 1, 0] : tensor<1x4x4x3xf32>
// CHECK-NEXT:   graph.transpose {{.*}} axes [0, 3, 1, 2] : tensor<1x3x4x4xf32>
// CHECK-NEXT:   graph.exp
