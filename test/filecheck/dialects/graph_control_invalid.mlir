// RUN: afe-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: graph.if: what each branch yields must be (tensor<4xf32>)
func.func @main(%x: tensor<4xf32>, %go: tensor<i1>) {
  %y = graph.if %go -> tensor<4xf32> { graph.yield %x } else { graph.yield %go }
  func.return
}

// -----

// CHECK: graph.if: the condition must be tensor<i1>, not tensor<4xi1>
func.func @main(%go: tensor<4xi1>) {
  graph.if %go { graph.yield } else { graph.yield }
  func.return
}

// -----

// CHECK: graph.loop: the next carried values must be (tensor<4xf32>)
func.func @main(%x: tensor<4xf32>, %go: tensor<i1>) {
  %y = graph.loop %i < 3 while %go (%h = %x) -> tensor<4xf32> { graph.yield %go, %i }
  func.return
}

// -----

// CHECK: graph.loop: the results must be (tensor<3xi64>)
func.func @main(%go: tensor<i1>) {
  %y = graph.loop %i < 3 while %go () -> tensor<2xi64> { graph.yield %go, %i }
  func.return
}

// -----

// CHECK: graph.scatter: updates (1, 5) do not fit in (2, 4)
func.func @main(%x: tensor<2x4xf32>, %at: tensor<1x1xi64>, %new: tensor<1x5xf32>) {
  %y = graph.scatter %x, %at, %new by set axis 0 : tensor<2x4xf32>
  func.return
}

// -----

// CHECK: graph.argsort: cannot take 5 of 4 elements
func.func @main(%x: tensor<4xf32>) {
  %y = graph.argsort %x first largest axis 0 : tensor<5xi64>
  func.return
}

// -----

// CHECK: graph.host: the keywords must be a JSON object
func.func @main(%x: tensor<4xf32>) {
  %y = graph.host "Trim"(%x) with "[1]" -> tensor<?xf32>
  func.return
}
