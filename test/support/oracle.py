"""ONNX Runtime as the source of right answers."""

import numpy as np


def onnxruntime_outputs(model, feeds):
    """Run a path or a ModelProto unoptimised, since the fused int8 kernels saturate on some processors."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # errors arrive as exceptions
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, dict(feeds))


def assert_close(actual, expected, tolerance=1e-4):
    """Lists of arrays have equal shapes and types. Floats agree to `tolerance` of the largest magnitude."""
    assert len(actual) == len(expected)
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        where = f"output {number}"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), (
            f"{where}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        )
        if want.dtype.kind == "f":
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=where)
        else:
            np.testing.assert_array_equal(got, want, err_msg=where)
