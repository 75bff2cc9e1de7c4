"""Parts of a transformer. As a script, it builds one kernel of them all in `kernel_meta/`, and prints its schedule."""

from afe import dsl


def gated_gelu(x, gate):
    """GELU by its sigmoid approximation, times a gate."""
    return x / (1 + dsl.vexp(x * -1.702)) * gate


def over_rows(reduce, x):
    """A reduction of each row, repeated along the row."""
    return dsl.broadcast(reduce(x, axis=-1, keepdims=True), x.shape)


def softmax(x):
    powers = dsl.vexp(x - over_rows(dsl.reduce_max, x))
    return powers * dsl.vrec(over_rows(dsl.reduce_sum, powers))


def layer_norm(x, scale, shift, epsilon=1e-5):
    centred = x - over_rows(dsl.reduce_mean, x)
    normal = centred * dsl.vrsqrt(over_rows(dsl.reduce_mean, centred * centred) + epsilon)
    return dsl.vmla(normal, dsl.broadcast(scale, x.shape), dsl.broadcast(shift, x.shape))


def attention(queries, keys, values):
    return softmax(dsl.matmul(queries, keys, trans_b=True) * queries.shape[-1] ** -0.5) @ values


if __name__ == "__main__":
    x, gate = (dsl.placeholder((197, 64), name=name) for name in ("x", "gate"))
    scale, shift = (dsl.placeholder((64,), name=name) for name in ("scale", "shift"))
    normal = layer_norm(x, scale, shift)
    result = gated_gelu(attention(normal, normal, normal), gate)
    schedule = dsl.auto_schedule(result)
    print(schedule)
    dsl.build(schedule, {"name": "block", "tensor_list": [x, scale, shift, gate, result]})
